"""Migration of the manifest and the job file of an export from format version 1."""

__lazy_modules__ = ["pandas"]

from typing import Any

import pandas as pd

from endosynth.migration.keys import rename_keys


def migrate_manifest(content: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content.get("left_out"), dict):
        return content
    return content | {"left_out": rename_keys(content["left_out"], {"off-label": "label-mismatch"})}


def serialize_v1_verdicts(header: list[str], rows: list[list[str]]) -> str:
    """Return the text whose hash a version 1 job file has as "verdicts", given the cells of an audit's images.csv."""
    table = pd.DataFrame(rows, columns=header)
    table["verdict"] = table["verdict"].str.lower()
    table["rare_prompt"] = ~table["rare_prompt"].str.lower().isin(["false", "0"])
    for column in table.filter(like="_agreement"):
        table[column] = pd.to_numeric(table[column].str.replace(",", "."), errors="coerce")
    return table.to_csv()
