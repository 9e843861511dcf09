import json

from endosynth.report.content import list_subgroup_aliases, redact_audit, redact_comparison

DATA = {"classes": ["Okafor", "Smith"], "mask_classes": ["background", "Jones"]}
RESULT = {
    "architecture": {"name": "probe", "target": {"task": "classification", "classes": ["Okafor", "Smith"]}},
    "subgroups": {"label": {"Smith": 1}, "Centre": {"Leeds": 2}, "center": {"York": 3}, "surgeon": {"Roe": 4}},
}


def test_redact_comparison_removes_user_text():
    results = RESULT | {
        "other_models": {"unet": RESULT},
        "settings": {"by": ["surgeon"], "margin": 0.02},
        "plan": {"start_from": "/home/Okafor"},
        "data": DATA,
    }
    text = json.dumps(redact_comparison(results, DATA))
    assert not any(name in text for name in ("Okafor", "Smith", "Jones", "Leeds", "York", "surgeon", "Roe"))


def test_redact_comparison_keeps_every_subgroup():
    subgroups = redact_comparison(RESULT | {"other_models": {}, "settings": {}}, DATA)["subgroups"]
    assert subgroups == {
        "Class": {"class 2": 1},
        "Center": {"center 1": 2},
        "Center (column 3)": {"center 1": 3},
        "Column 4": {"value 1": 4},
    }
    assert [alias.title for alias in list_subgroup_aliases(RESULT, DATA)] == list(subgroups)


def test_redact_audit_numbers_classes_and_centers():
    realism = {"classes": {"Smith": 1}, "centres": {"York": 2}}
    audit = {"data": DATA, "centres": ["Leeds", "York"], "realism": realism, "lesions": None}
    redacted = redact_audit(audit | {"other_encoders": [realism]})
    assert redacted["realism"] == {"classes": {"Class 2": 1}, "centres": {"Center 2": 2}}
    assert not any(name in json.dumps(redacted) for name in ("Okafor", "Smith", "Jones", "Leeds", "York"))
