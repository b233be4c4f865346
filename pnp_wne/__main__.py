"""Run the `pnp-wne` command as `python -m pnp_wne`, which is the form that `torchrun -m` needs."""

from .cli import main

raise SystemExit(main())
