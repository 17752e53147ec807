"""These tests run against the checkout of ComfyUI that COMFYUI names, and otherwise against the stand-in."""

import logging

import pytest

from tests.comfyui.workflows import host


@pytest.fixture
def comfy(tmp_path, monkeypatch):
    """Runs a node: `comfy("KSampler", model=...)`. Its models folder is new."""
    monkeypatch.setattr(host().folder_paths, "models_dir", str(tmp_path))
    return host()


@pytest.fixture
def said(caplog):
    """Gives what the nodes have told the user since it was last called."""
    caplog.set_level(logging.INFO)

    def since():
        text = " ".join(message for message in caplog.messages if message.startswith("Fastguide"))
        caplog.clear()
        return text

    return since
