"""Guidance and plans in ComfyUI. Nothing here imports it: the node pack in comfyui/ hands over what is needed."""
