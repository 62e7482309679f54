"""Outputs as results and executed notebooks hold them."""

import json

from pysb_kernel.api import outputs


def display(text):
    return {"data": {"text/plain": text}, "metadata": {}, "transient": {"display_id": "a"}}


def test_an_update_cannot_multiply_itself_without_bound(monkeypatch):
    monkeypatch.setattr(outputs, "MAX_REPEATED_BYTES", 25_000)
    displays = outputs.Displays()
    cells = [outputs.Area(displays) for _ in range(50)]
    for cell in cells:
        cell.publish("display_data", display(""))
    cells[0].publish("update_display_data", display("x" * 10_000))
    shown = [cell.to_json()[0]["data"]["text/plain"] for cell in cells]
    assert shown[:3] == ["x" * 10_000] * 3
    assert "too large to repeat" in shown[3]
    assert len(json.dumps(shown)) < 40_000
