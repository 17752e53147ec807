"""The entry point of fastguide's node pack for ComfyUI."""

from .nodes import FastguideGuidance, FastguideSpeed

NODE_CLASS_MAPPINGS = {"FastguideSpeed": FastguideSpeed, "FastguideGuidance": FastguideGuidance}
NODE_DISPLAY_NAME_MAPPINGS = {"FastguideSpeed": "Fastguide Speed", "FastguideGuidance": "Fastguide Guidance"}
