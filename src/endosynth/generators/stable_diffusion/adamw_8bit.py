"""8-bit AdamW (Dettmers et al., 2022). Importing this module requires bitsandbytes, from the `8bit` extra."""

from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit


class ResumableAdamW8bit(AdamW8bit):
    """An `AdamW8bit` whose state consists only of unshared tensors, as a safetensors checkpoint requires."""

    def state_dict(self) -> dict[str, Any]:
        state_dict = torch.optim.Optimizer.state_dict(self)
        state = {
            index: {name: torch.as_tensor(value).clone() for name, value in parameter_state.items()}
            for index, parameter_state in state_dict["state"].items()
        }
        return {**state_dict, "state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for parameter_state in state_dict["state"].values():
            parameter_state["step"] = int(parameter_state["step"])
            if "qmap1" in parameter_state:  # small tensors stay in 32 bits and have no quantization map
                for name in ("state1", "state2"):
                    parameter_state[name] = parameter_state[name].byte()
        super().load_state_dict(state_dict)
