"""The report page as a whole, and as a real browser parses it."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest

from trl_entropy.monitoring import runlog
from trl_entropy.report import write_report

from .logs import AUTO, DIVERSE, SATURATED, STEADY, TARGET, UNTRAINED, make_eval_record, write_run

NAME = "_$x^$ <b>实验 & {{ 7 }}"
PROMPT = '</style><script>document.title = "ran"</script>'
IMAGE = '<img src=x onerror="document.title=1">'
# Text, entropy and the expected CSS class. The empty token is the first bytes of the emoji.
TOKENS = [
    ("<think>", 0.004, "s0"),
    ("</script>", 0.1, "s1"),
    (IMAGE, 0.75, "s2"),
    ("", 1.25, "s3"),
    ("🐈", 2.5, "s4"),
    (" 猫が好き", 3.5, "s5"),
    ("\n  &amp;", 9.0, "s6"),
    ("<!--", None, "no-entropy"),
]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(html)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in ("meta", "link", "img", "input"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)

    def find_texts(self, path):
        return ["".join(element.itertext()) for element in self.root.iterfind(path)]

    def get_figure_text(self, title):
        return " ".join(self.find_texts(f".//figure[h3='{title}']")[0].split())


def write_log(directory, floor, settings, extra_metrics, held_out):
    records = []
    for step in range(1, 31):
        entropy = max(floor, 2.6 * 0.8 ** (step - 1))
        metrics = {"entropy": entropy, "entropy/p10": entropy / 4, "entropy/p90": 2 * entropy, **extra_metrics}
        metrics["reward"] = 1.05 - 0.06 * math.exp(entropy)
        records.append(
            {"kind": "step", "step": step, "metrics": metrics, "histogram": [step] * 16, "by_position": [2, None, 1]}
        )
        tokens, entropies, _ = zip(*TOKENS, strict=True)
        records.append(
            {"kind": "sample", "step": step, "prompt": PROMPT, "advantage": 1, "tokens": tokens, "entropy": entropies}
        )
    records.append({"kind": "alarm", "step": 6, "alarm": "collapse", "message": IMAGE})
    top = [[text, 1, 1.0] for text, _, _ in TOKENS]
    records.append({"kind": "tokens", "step": 30, "first_step": 1, "entropy": 9, "top": top, "positions": [[8, 9]]})
    records += [make_eval_record(step, rewards, IMAGE, **{PROMPT: rewards}) for step, rewards in held_out.items()]
    header = {"step": 0, "model": IMAGE, "settings": settings, "config": settings | {IMAGE: floor}, "max_steps": 30}
    runlog.start(directory / runlog.FILE_NAME, header)
    runlog.append(directory / runlog.FILE_NAME, records)
    return directory


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    plain = write_log(root / NAME, 0.05, {}, {}, {})
    signals = {"entropy/target": 1.5, "entropy/control": 800.0, "entropy_coef": 0.1, "policy_loss": 0.0}
    controlled = write_log(root / "held", 1.5, {"entropy_control": "target"}, signals, {0: UNTRAINED, 30: DIVERSE})
    return write_report([plain, controlled], root / "new directory/report.html")


def test_page_compares_collapsed_and_controlled_run(report):
    page = ParsedPage(report.read_text(encoding="utf-8"))
    assert page.find_texts(".//article//bdi") == [NAME, "held"]
    assert page.find_texts(".//article//strong") == ["Collapsed", "Improved"]
    assert "800" in page.find_texts(".//figure[h3='Control signal']//text")
    assert "Predicted ceiling 0.990 ± 0.000" in page.get_figure_text("Reward against entropy")
    assert "0.06 exp(H) + 1.05 on 30 points of training reward" in page.get_figure_text("Reward against entropy")
    assert "No fit: the run controls entropy" in page.find_texts(".//div[@id='run-2']")[0]
    steps = [
        int(re.findall(r"\d+", text)[0]) for text in page.find_texts(".//div[@id='run-1']//p[@class='sample-header']")
    ]
    assert steps == [1, 2, 3, 4, 27, 28, 29, 30]


def test_page_shows_held_out_results_of_every_dataset_first(tmp_path):
    runs = []
    for seed in range(2):
        for name, settings, last in (("plain", {}, SATURATED), ("held", TARGET, DIVERSE)):
            options = {
                "held_out": (UNTRAINED, last),
                "extra": [make_eval_record(30, last[40:], "eval_hard")],
                "seed": seed,
            }
            fractions = {"groups/all_wrong": 0.5, "groups/all_right": 0.25}
            runs.append(
                write_run(tmp_path / f"{name}{seed}", STEADY, 0.5, None, settings, metrics=fractions, **options)
            )
    page = ParsedPage(write_report(runs, tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.find_texts(".//h1") == [
        "For eval: entropy_control=target beats plain GRPO on held-out pass@1 and pass@8."
    ]
    assert page.find_texts(".//h3[@class='metric']") == ["eval", "eval_hard"]
    assert page.find_texts(".//figure/h3")[:7] == ["pass@1", "pass@8", "pass@k, first and last"] * 2 + ["Entropy"]
    row = " ".join(page.find_texts(".//table[@class='scores']/tbody/tr")[1].split())
    assert "0.05 → 0.71" in row and "0.40 → 0.92" in row and "52 gained, 0 lost of 100" in row
    for title, height in (("All-incorrect groups", "500"), ("All-correct groups", "750")):
        lines = page.root.findall(f".//figure[h3='{title}']//path")
        assert [set(line.get("d").split()[1::2]) for line in lines] == [{height}] * 2


def test_page_explains_auto_and_plots_its_bonus(tmp_path):
    metrics = {"entropy/control": 0.0, "entropy_coef": 0.04, "rewards/form/mean": 1.0, "rewards/accuracy/mean": 0.5}
    run = write_run(tmp_path / "run", STEADY, 1.5, np.linspace(2, 0, 30), AUTO, metrics=metrics)
    page = ParsedPage(write_report([run], tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "not meant to track the mean floor" in page.find_texts(".//section[@id='training']/p")[0]
    assert "mean floor" in page.get_figure_text("Entropy") and "log scale" not in page.get_figure_text("Entropy")
    assert "0.04" in page.find_texts(".//figure[h3='Control signal']//text")
    assert {"form", "accuracy"} < set(page.find_texts(".//figure/h3"))


def test_twenty_groups_get_distinct_line_styles(tmp_path):
    runs = [write_run(tmp_path / str(n), config={"beta": n}, held_out=(UNTRAINED, DIVERSE)) for n in range(20)]
    page = ParsedPage(write_report(runs, tmp_path / "report.html").read_text(encoding="utf-8"))
    lines = page.root.find(".//figure[h3='pass@1']").iter("path")
    assert len({tuple(line.get("class").split()[2:]) for line in lines}) == 20


def test_page_has_no_external_references(report):
    html = report.read_text(encoding="utf-8")
    links = [v for node in ParsedPage(html).root.iter() for k, v in node.items() if k.endswith(("href", "src"))]
    assert {link[0] if link[0] == "#" else link[:5] for link in links} == {"#", "data:"}
    assert not re.search(r"url\((?!#)|@import", html)


def test_model_text_is_escaped_in_browser(report, tmp_path):
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    assert chromium, "CI must have chromium on PATH"
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-quic", f"--user-data-dir={tmp_path}"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    result = subprocess.run([chromium, *flags, "--dump-dom", report.as_uri()], capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr

    page = ParsedPage(result.stdout.decode())
    assert not {"script", "img", "think"} & {element.tag for element in page.root.iter()}
    assert page.find_texts("head/title") == [f"Entropy report: {NAME}, held"]
    assert page.find_texts(".//p[@class='prompt']") == [PROMPT] * 16
    assert page.find_texts(".//p[@class='alarm']") == [f"Warning at step 6. {IMAGE}"] * 2
    assert page.find_texts(".//h3[@class='metric']/code") == [IMAGE, IMAGE, PROMPT]
    assert page.find_texts(".//li/bdi")[:3] == ["<think>", "</script>", IMAGE.replace(" ", "␣")]
    expected = [
        (text, "no entropy logged" if h is None else f"{h:.3f} nats", css_class) for text, h, css_class in TOKENS
    ]
    completions = page.root.findall(".//p[@class='completion']")
    assert [[(s.text or "", s.get("title"), s.get("class")) for s in c] for c in completions] == [expected] * 16
    assert page.find_texts(".//p[@class='completion']") == ["".join(text for text, _, _ in TOKENS)] * 16


def test_upstream_run_is_reported_without_importing_torch(tmp_path):
    history = [
        {"step": 10 * i, "entropy": 2 - i / 5.5, "reward": 1 - 0.1 * math.exp(2 - i / 5.5)} for i in range(1, 11)
    ]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    script = (
        "import sys; from trl_entropy.report import write_report; write_report(['.'], 'report.html');"
        "print({'torch', 'transformers', 'trl'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "set()"
    page = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.find_texts(".//article//strong") == ["Collapsed"]
    assert "Train with EntropyGRPOTrainer" in page.find_texts(".//p[@class='advice']")[0]
    assert "eval_dataset" in page.find_texts(".//section[@id='held-out']")[0]
    assert "Predicted ceiling 0.900" in page.get_figure_text("Reward against entropy")
    assert "no per-token data" in page.get_figure_text("Entropy distribution")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("records", "chart_count"),
    [
        ([], 0),
        ([{"kind": "step", "step": 1, "metrics": {}, "histogram": [0] * 16, "by_position": []}], 0),
        ([{"kind": "step", "step": 1, "metrics": {"entropy": 0}, "histogram": [1] * 16, "by_position": [0]}], 3),
        ([{"kind": "sample", "step": 1, "prompt": "\ud83d", "advantage": None, "tokens": [], "entropy": []}], 0),
    ],
)
def test_page_renders_for_run_with_almost_no_records(tmp_path, records, chart_count):
    runlog.start(tmp_path / runlog.FILE_NAME, {"step": 0, "model": "tiny-model", "settings": {}})
    runlog.append(tmp_path / runlog.FILE_NAME, records)
    page = ParsedPage(write_report([tmp_path], tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.find_texts(".//article//strong") == ["In progress"]
    assert len(page.root.findall(".//svg[@class='chart']")) == chart_count


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_random_partial_runs_produce_page_and_json(tmp_path, seed):
    rng = np.random.default_rng(seed)
    runs = []
    for index in range(rng.integers(1, 7)):
        steps = rng.choice([0, 1, 3, 8, 40])
        curves = rng.random((3, steps)) * rng.choice([0, 1e-7, 1, 1e4], (3, 1))
        extra = []
        for step in rng.choice([0, steps // 2, steps], rng.integers(5)).tolist():
            shape = (rng.choice([1, 5, 6]), rng.choice([1, 2, 6]))
            rewards = rng.choice([0, 1, -2.5, np.nan], shape, p=rng.dirichlet([0.4] * 4))
            rewards[0, 0] = rng.integers(2)
            functions = {"form": rewards, "never": rewards * np.nan} if rng.integers(2) else {}
            extra.append(make_eval_record(step, rewards, str(rng.choice(["eval", "eval_hard"])), **functions))
        options = {
            "status": rng.choice([None, "finished", "stopped", "interrupted", "failed"]),
            "max_steps": 40,
            "extra": extra,
        }
        columns = [curves[0], *(curve if rng.integers(3) else None for curve in curves[1:])]
        settings = [{}, TARGET, AUTO][rng.integers(3)]
        runs.append(write_run(tmp_path / str(index), *columns, settings, seed=int(rng.integers(9)), **options))
    page = ParsedPage(
        write_report(runs, tmp_path / "report.html", tmp_path / "report.json").read_text(encoding="utf-8")
    )
    summary = json.loads((tmp_path / "report.json").read_text())
    assert page.find_texts(".//h1") == [summary["answer"]["headline"].replace("`", "")]
    assert not re.search(r"\b(nan|inf|None)\b", page.find_texts(".//main")[0])
