#!/usr/bin/env bash
# Train the large grayscale and color priors on a GPU. Repeating an interrupted run resumes it.
#
#   recipes/large_priors.sh DATA/train OUTPUT_DIRECTORY [MINUTES [options of priors.py]]
#
# MINUTES is the total training time, 60 by default. PYTHON selects the interpreter. The results are
# grey-large.safetensors and colour-large.safetensors, for solve(operator, y, PATH, quality="best").
set -euo pipefail
usage="usage: recipes/large_priors.sh DATA/train OUTPUT_DIRECTORY [MINUTES [options of priors.py]]"
data="${1:?$usage}"
output_directory="${2:?$usage}"
total_minutes="${3:-60}"
overrides=("${@:4}")
root="$(realpath "$(dirname "$0")/..")"
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
mkdir -p "$output_directory"

# The arguments are the output's name, the percentage of the total time, the prior, the stage and its options.
train_stage() {
  local output_path="$output_directory/$1.safetensors"
  local minutes
  minutes="$(awk "BEGIN { print $total_minutes * $2 / 100 }")"
  [[ -e "$output_path" ]] || "${PYTHON:-python}" "$root/recipes/priors.py" "$3" "$4" "$data" -o "$output_path" \
    --minutes "$minutes" "${@:5}" "${overrides[@]}"
}

denoise=(--patches 64 --side 128)
in_loop=(--quality best --patches 16 --side 112 --reuse 3 --rate 0.0006)
grey_start="$output_directory/grey-denoise.safetensors"
colour_start="$output_directory/colour-denoise.safetensors"
train_stage grey-denoise 40 grey denoise "${denoise[@]}" --rate 0.003 --size large
train_stage colour-denoise 30 colour denoise "${denoise[@]}" --rate 0.0025 --start "$grey_start" --seed 1
train_stage grey-large 15 grey in-loop "${in_loop[@]}" --start "$grey_start" --seed 2
train_stage colour-large 15 colour in-loop "${in_loop[@]}" --start "$colour_start" --seed 3
