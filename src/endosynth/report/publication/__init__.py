"""The tables, figures and references of a report, as files for a paper."""
