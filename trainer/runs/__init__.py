"""Defines a run's folder and its records, and ranks and judges results.

The launcher uses these in any image, so they need Python 3.10 and nothing else.
"""
