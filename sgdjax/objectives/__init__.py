"""Objective types, penalties and `Problem`, the interface through which methods evaluate them."""
