"""Turns the JSON in a results folder into one Markdown page with plots."""

from bench.report.page import write_report

__all__ = ["write_report"]
