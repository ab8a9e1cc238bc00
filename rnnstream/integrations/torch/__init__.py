"""`LSTM` and `GRU` modules that replace torch.nn's, and an `SRU`.

They use as many threads as `torch.get_num_threads()` allows.
"""

from rnnstream.common.extras import require

require("torch", "torch")

from rnnstream.integrations.torch.modules import GRU, LSTM, SRU  # noqa: E402

__all__ = ["GRU", "LSTM", "SRU"]
