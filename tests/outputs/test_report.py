import re
from dataclasses import replace
from types import SimpleNamespace

import matplotlib
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.metrics import precision_recall_curve

from tests.builders import find_blobs
from yolov8_uq import ExternalDetector, FusionConfig, InputError, Predictor
from yolov8_uq.commands.report import ReportConfig, write_report
from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.outputs.report import clean, tables
from yolov8_uq.outputs.report.page import SECTIONS
from yolov8_uq.outputs.report.sources import ReportData
from yolov8_uq.outputs.report.style import RC
from yolov8_uq.study import results
from yolov8_uq.study.config import StudyMethod
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.study.study import Study
from yolov8_uq.text import csv_text, from_csv_text
from yolov8_uq.uncertainty.measures import MEASURES, Measure

pytestmark = pytest.mark.filterwarnings("error:constrained_layout")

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


def test_a_wide_latex_table_is_split_and_loses_no_cell():
    cells = {f"score {n}": [tables.Cell(0.1 + n / 100, 0, 1)] for n in range(12)}
    latex = tables.as_latex(pd.DataFrame({"method": ["last_layer_ensemble"], **cells}))
    parts = latex.split(r"\begin{tabular}")[1:]
    assert len(parts) > 1
    assert all(r"last\_layer\_ensemble &" in part for part in parts)
    assert re.findall(r"& (0\.\d+)", latex) == [f"{0.1 + n / 100:.3f}" for n in range(12)]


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


@pytest.fixture
def three_methods(tmp_path):
    """Scores whose resamples are known: `best` and `close` move apart, and `behind` with `best`."""
    noise = torch.cat([torch.zeros(1), torch.linspace(-0.1, 0.1, 101)]).double()
    maps = {"close": 0.49 - noise, "best": 0.5 + noise, "behind": 0.48 + noise}
    scores = {}
    for name, value in maps.items():
        own = dict.fromkeys([*MEASURES, "box_nll", "box_nll_aleatoric"], value)
        own |= {"auroc_confidence": 0.7 + noise, "auroc_score": 0.7 + noise}
        own["auroc_epistemic_box"] = 0.6 + 0.2 * (name == "behind") + noise
        fog = {"map": value + (name == "behind")}
        scores[name] = {CLEAN: own | {"map": value}, Condition("fog", 1): fog}
    results.write_table(results.results_table(scores), tmp_path / "results.csv")
    results.write_table(results.comparisons_table(scores), tmp_path / "comparisons.csv")
    methods = [SimpleNamespace(name=name) for name in maps]
    return ReportData(SimpleNamespace(folder=tmp_path, methods=methods))


def test_the_answer_names_the_best_method_and_the_best_measure(three_methods):
    assert tables.findings(three_methods)[0] == (
        "mAP",
        "best (0.500); not significantly better than close",
        "behind (1.48); significantly better than all others",
    )
    best, against_score, _ = tables.conclusions(three_methods)
    assert best.endswith("behind with “Epistemic box” (AUROC 0.800).")
    assert against_score.endswith(": behind with “Epistemic box” (+0.100).")


def test_tables_mark_the_best_and_what_differs_from_it(three_methods):
    headline, boxes = (item.content for item in tables.scores(three_methods))
    rows = [line.split(" & ")[:3] for line in tables.as_latex(headline).splitlines()[5:8]]
    spread = r"\,{\scriptsize$\pm$0.095}"  # 95% of a uniform distribution of half-width 0.1
    assert rows == [
        ["close", f"0.490{spread}", f"0.490{spread}"],
        ["best", rf"\textbf{{0.500}}{spread}", f"0.500$^*${spread}"],
        ["behind", f"0.480$^*${spread}", rf"\textbf{{0.480}}{spread}"],
    ]
    assert list(boxes) == ["method", "Box NLL ↓"]  # without its copy, the aleatoric NLL
    (item,) = tables.differences(three_methods)
    paired = tables.as_numbers(item.content).set_index(["method", "images"])
    assert paired.mAP["behind", "corrupted"] == pytest.approx(1.48 - 0.49)
    assert paired["mAP low"]["best", "clean"] == pytest.approx(0.01 - 0.19)


def test_curves_and_classes_agree_with_other_software(config):
    blobs = Predictor(ExternalDetector(find_blobs, CLASSES), device="cpu")
    config = replace(config, methods={}, corruptions=(), unknown_classes=CLASSES[-1])
    scores = evaluate(config, predictors={"blobs": blobs}).set_index("metric").value
    report = ReportData(Study.open(config.out))
    (judgement,) = report.judgements.values()
    found, correct = judgement.found.scores.round(decimals=1), judgement.matches.correct
    precision, recall, _ = precision_recall_curve(correct, found)
    curve = clean.selection_curve(judgement, -found)
    assert len(curve) > 2
    assert curve.precision.tolist() == pytest.approx(precision[-2::-1])
    assert curve.recall.tolist() == pytest.approx(recall[-2::-1] * scores["recall"])
    _, table = clean.by_class(report)
    assert tables.as_numbers(table.content).AP.mean() == pytest.approx(
        scores["map"]
    )  # from COCO's evaluator
    (unknown,) = tables.unknown_objects(report)
    assert unknown.content.iloc[0, 1].value == pytest.approx(scores["unknown_mistaken"])


def test_a_measure_registered_after_scoring_reaches_every_figure_and_table(config, monkeypatch):
    evaluate(config)
    for name in ("widest", "signed"):
        measure = Measure(lambda c: c.boxes[:, 0] - 40, title=name.upper())
        monkeypatch.setitem(MEASURES, name, measure)
    report, shown = ReportData(Study.open(config.out)), set()
    with matplotlib.rc_context(RC):
        items = [item for makers in SECTIONS.values() for make in makers for item in make(report)]
    for name, _, _, content in items:
        if isinstance(content, Figure):
            words = " ".join(text.get_text() for text in content.findobj(Text))
        else:
            words = " ".join(cell.text for cell in tables.as_cells(content)[0])
        words = " ".join(words.split())
        assert ("Epistemic class" in words) == ("WIDEST" in words) == ("SIGNED" in words), name
        shown |= {name} if "SIGNED" in words else set()
        assert "no value" not in words or name not in ("measures", "shift", "risk_coverage")
    assert shown >= {"auroc", "risk_coverage", "violins", "classes_table", "shift", "measures"}
    assert shown >= {"measures_thesis", "followed", "confidence", "fusion", "convergence_2"}

    evaluate(replace(config, methods={"pair": config.methods["pair"]}))
    stored = pd.read_csv(config.out / "results.csv").query("metric == 'signed' and severity == 0")
    assert stored.value.tolist() == pytest.approx(report.clean.signed.tolist(), rel=1e-4)


@pytest.mark.parametrize("name", ["plain", "=1+1", "'=1", "'quoted", "-x", "@a"])
def test_csv_protection_is_reversible(name):
    assert from_csv_text(csv_text(name)) == name
    assert csv_text(name)[0] not in "=+-@"


def test_needs_a_finished_study(tmp_path):
    with pytest.raises(InputError, match="no finished evaluation"):
        write_report(ReportConfig(tmp_path))
