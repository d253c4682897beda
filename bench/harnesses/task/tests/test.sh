#!/bin/bash
# `py` is found only if the Dockerfile's PATH reaches the verifier.
if py /tests/check.py; then echo 1; else echo 0; fi | tail -1 > /logs/verifier/reward.txt
