"""Every decision that depends on the kind of operator, with one module for each kind."""

from ._analysis import DoubtFlags, MeasurementAnalysis, NoiseWeighting, ResidualAnalysis
from ._image_domain import ImageDomainModality
from ._modality import Modality
from ._mri import declare_white_coil_noise, whiten_coil_noise
from ._nonlinear_schedules import NONLINEAR_SCHEDULES_FILE, load_nonlinear_schedule_model
from ._registry import convert_physics, register_modality, select_modality
from ._tomography import TOMOGRAPHY_SCHEDULE_FILE, get_projection, load_tomography_schedule

__all__ = [
    "NONLINEAR_SCHEDULES_FILE",
    "TOMOGRAPHY_SCHEDULE_FILE",
    "DoubtFlags",
    "ImageDomainModality",
    "MeasurementAnalysis",
    "Modality",
    "NoiseWeighting",
    "ResidualAnalysis",
    "convert_physics",
    "declare_white_coil_noise",
    "get_projection",
    "load_nonlinear_schedule_model",
    "load_tomography_schedule",
    "register_modality",
    "select_modality",
    "whiten_coil_noise",
]
