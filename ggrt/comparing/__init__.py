"""Measure quants against their base, and present the result as a table, a model card and a plot."""
