"""A checkout's own server on loopback, with the pack installed into folders of the test's."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from tests.comfyui.real import CHECKOUT, PACK

PREVIEW = (1).to_bytes(4)  # how the binary message of one starts
LAST_EVENTS = ("execution_success", "execution_error", "execution_interrupted")


class Queued(NamedTuple):
    outcome: str
    latents: torch.Tensor | None
    texts: dict[str, str]  # the last that each node showed
    previews: int


class Server:
    def __init__(self, base):
        self.base = base
        (base / "custom_nodes").mkdir()
        subprocess.run([sys.executable, PACK / "install.py", base], check=True)
        (base / "custom_nodes/server_nodes.py").symlink_to(Path(__file__).with_name("server_nodes.py"))

    @contextlib.contextmanager
    def running(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-E", CHECKOUT / "main.py", "--cpu", "--base-directory", self.base]
        command += ["--listen", "127.0.0.1", "--port", str(self.port), "--database-url", "sqlite:///:memory:"]
        command += ["--preview-method", "latent2rgb", "--disable-api-nodes"]
        with (path := self.base / "server.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.base)
        try:
            while "To see the GUI" not in path.read_text():
                assert process.poll() is None, path.read_text()
                time.sleep(0.2)
            yield self
        finally:
            process.terminate()
            process.wait()

    def queue(self, workflow, interrupt=False):
        """Runs a workflow whose node "save" is a SaveLatent, as a browser would."""
        return asyncio.run(self._queue(workflow, interrupt))

    async def _queue(self, workflow, interrupt):
        import aiohttp

        latents, texts, previews = None, {}, 0
        async with aiohttp.ClientSession(f"http://127.0.0.1:{self.port}") as http, http.ws_connect("/ws") as events:
            client = (await events.receive_json())["data"]["sid"]
            reply = await http.post("/prompt", json={"prompt": workflow, "client_id": client})
            assert reply.ok, await reply.text()
            async for message in events:
                if isinstance(message.data, bytes):
                    previews += message.data.startswith(PREVIEW)
                    if interrupt and previews:
                        await http.post("/interrupt", json={})
                        interrupt = False
                elif (event := message.json())["type"] == "fastguide.report":
                    texts[event["data"]["node"]] = event["data"]["text"]
                elif event["type"] == "executed":
                    saved = event["data"]["output"]["latents"][0]["filename"]
                    latents = safetensors.torch.load_file(self.base / "output" / saved)["latent_tensor"]
                elif event["type"] in LAST_EVENTS:
                    return Queued(event["data"].get("exception_message", event["type"]), latents, texts, previews)
        raise ConnectionError((self.base / "server.log").read_text())
