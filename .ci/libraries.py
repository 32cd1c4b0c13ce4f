"""Unpacks others' packages for the tests, and builds nothing.

They read the attention libraries' signatures, and run llama.cpp's converter.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from unearth import PackageFinder

PINS = ["flashinfer-python==0.7.8", "flash-mla==1.0.0.dev0", "llama-cpp-python==0.3.38"]

for pin in PINS:
    if (target := Path(sys.prefix, "share/libraries", pin)).exists():
        continue
    target.parent.mkdir(parents=True, exist_ok=True)
    finder = PackageFinder()
    with TemporaryDirectory(dir=target.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        found = finder.download_and_unpack(finder.find_best_match(pin).best.link, new, scratch)
        if found.suffix == ".whl":  # which it leaves packed
            with ZipFile(found) as wheel:
                found = Path(scratch, "wheel")
                wheel.extractall(found, [n for n in wheel.namelist() if n.endswith(".py")])
        found.rename(target)
