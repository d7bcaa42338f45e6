"""The manual's pages, and the snippets in them."""

import re
import shlex

from tests.support.files import ROOT, run_python
from tests.support.ranks import free_port

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_as_in_the_manual(module, directory):
    """Runs each of the manual's torchrun lines for this module, on loopback, and returns what each has printed."""
    lines = [line for page in PAGES for text in snippets("sh", page) for line in text.splitlines() if module in line]
    outputs = []
    for line in lines:
        launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        outputs.append(run_python(*launch, *shlex.split(line, comments=True)[1:], cwd=directory).stdout)
    return outputs
