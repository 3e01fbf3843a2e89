"""The nightly job: each engine under a fresh seed, one report, and a comparison with the nights before."""
