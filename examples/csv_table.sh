#!/bin/sh
# A CSV file, as a spreadsheet saved it, to a report. plants.csv holds made-up measurements.
set -e
genbound run table --data "$(dirname "$0")/plants.csv" --label kind --n 20 40 --m 1 --k1 2 --out plants
genbound report plants
