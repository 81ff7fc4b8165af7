import json


def edit_json(path, changes):
    """As a user would: these keys are set, and the others stay. A missing file is made."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(saved | changes))
