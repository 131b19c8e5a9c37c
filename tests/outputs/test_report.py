import re
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from yolov8_uq import FusionConfig, InputError
from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.outputs.report import ReportConfig, verdict, write_report
from yolov8_uq.study import results
from yolov8_uq.study.config import StudyMethod
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.text import csv_text, from_csv_text

NAMES = ("=1+1", r"_a_b$ \frac$ <b>../x")


@pytest.fixture
def config(study_config):
    return study_config


def test_the_page_is_self_contained_and_names_stay_text(config):
    evaluate(replace(config, methods=dict(zip(NAMES, config.methods.values(), strict=True))))
    page = write_report(ReportConfig(config.out, sweep=NAMES[1]))
    html = page.read_text()
    assert "<b>" not in html
    assert "&lt;b&gt;../x" in html
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]+)"', html))
    links = [link for link in re.findall(r'href="([^"]+)"', html) if not link.startswith("#")]
    assert {link.rpartition(".")[2] for link in links} == {"pdf", "png", "csv", "tex"}
    assert all((page.parent / link).stat().st_size > 0 for link in links)
    assert pd.read_csv(page.parent / "tables/clean_scores.csv").method.tolist() == [
        "'=1+1",
        NAMES[1],
    ]
    latex = (page.parent / "tables/clean_scores.tex").read_text()
    assert r"\_a\_b\$ \textbackslash{}frac\$ \textless{}b\textgreater{}../x" in latex


def test_a_study_that_found_nothing_still_has_a_report(config, members):
    evaluate(replace(config, methods={}, weights=members[0], corruptions=(), confidence=0.999999))
    assert "single (0.000)" in write_report(ReportConfig(config.out)).read_text()


def test_a_method_with_its_own_fusion_rule(config, members):
    config = replace(config, nms_iou=0.2)  # The untrained anchors overlap little.
    own = StudyMethod(weights=members[0], fusion=FusionConfig("bayesod"))
    results = evaluate(replace(config, methods={"own": own}, resamples=0))
    plain = replace(config, methods={}, weights=members[0], out=config.out / "plain", resamples=0)
    variance = "metric == 'aleatoric_box' and severity == 0"
    assert results.query(variance).value.item() < evaluate(plain).query(variance).value.item()
    assert write_report(ReportConfig(config.out)).is_file()
    # The store holds no suppressed anchors, so other rules cannot be swept from it.
    assert "fusion" not in set(pd.read_csv(config.out / "report/sweeps.csv").knob)


def test_the_answer_names_the_best_and_those_within_noise():
    noise = torch.cat([torch.zeros(1), torch.linspace(-0.1, 0.1, 101)]).double()
    maps = {"close": 0.49 - noise, "best": 0.5 + noise, "behind": 0.48 + noise}
    fog = Condition("fog", 1)
    scores = {
        name: {CLEAN: {"map": m}, fog: {"map": m + (name == "behind")}} for name, m in maps.items()
    }
    report = SimpleNamespace(
        results=results.results_table(scores), comparisons=results.comparisons_table(scores)
    )
    answer = verdict.findings(report)[0]
    assert answer.on_clean == "best (0.500); within noise of close"
    assert answer.on_corrupted == "behind (1.48), beyond noise; next is best (0.500)"


@pytest.mark.parametrize("name", ["plain", "=1+1", "'=1", "'quoted", "-x", "@a"])
def test_csv_protection_is_reversible(name):
    assert from_csv_text(csv_text(name)) == name
    assert csv_text(name)[0] not in "=+-@"


def test_needs_a_finished_study(tmp_path):
    with pytest.raises(InputError, match="no finished evaluation"):
        write_report(ReportConfig(tmp_path))
