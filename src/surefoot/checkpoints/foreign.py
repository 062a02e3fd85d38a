"""Names the files of other libraries that users take for checkpoints. Nothing in them is loaded."""

import contextlib
import zipfile
from pathlib import Path

from surefoot.core.errors import CheckpointError

_BY_FIRST_BYTES = {
    **{
        bytes([0x80, protocol]): "a pickle, as pickle and torch.save write"
        for protocol in (2, 3, 4, 5)
    },
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
}
_BY_MEMBER = {
    "_stable_baselines3_version": "a Stable-Baselines3 model, which that library's own load opens",
    "policy.pth": "a Stable-Baselines3 model, which that library's own load opens",
    "archive_format": "a torch.export program, which torch.export.load opens",
    "constants.pkl": "a TorchScript module, which torch.jit.load opens",
    "data.pkl": "a PyTorch file, as torch.save writes",
    ".npy": "a NumPy archive",
}


def refusal(path: Path) -> CheckpointError | None:
    """For a file that could not be read as a checkpoint, if it is of a known other kind."""
    if kind := _kind_of(path):
        return CheckpointError(
            f"{path} is {kind}. It is not a Surefoot checkpoint: give a run folder, or a "
            ".safetensors file that agent.save() wrote."
        )
    return None


def _kind_of(path: Path) -> str | None:
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        with open(path, "rb") as file:
            start = file.read(32)
        if start[8:9] == b"{" and not any(start[4:8]):  # a safetensors file, so it is damaged
            return None
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            found = (x for end, x in _BY_MEMBER.items() if any(y.endswith(end) for y in names))
            return next(found, "a zip archive, which you may have to unpack")
        if start[:1] == b"\x08" and (start[2:3] == b"\x12" or path.suffix.lower() == ".onnx"):
            return "an ONNX model, which onnxruntime runs"
        return next((x for first, x in _BY_FIRST_BYTES.items() if start.startswith(first)), None)
    return None
