"""Where a trial departs from the ChronoEarth paper's protocol."""

from collections.abc import Iterator

from landgauge.models.series_description import read_series_description
from landgauge.training.plans.runs import Record
from landgauge.training.plans.trials import PAPER_RATES, Trial

_BACKBONES = ("spectralvit-base", "lessvit-base")
_PUBLISHED = tuple(name + size for name in ("dofa", "satmae", "dinov3", "hypersigma") for size in ("", "-base"))
_FRAMES = {"short": (1, 4), "long": (2, 4, 8)}
_RECIPE = ("epochs", "steps", "minutes", "batch_size")


def departures(trial: Trial, record: Record) -> Iterator[str]:
    """`record` is of one of its trained runs."""
    settings = trial.settings
    if not trial.paper:
        yield "The recipe is landgauge's default, not the paper's."
    for key in _RECIPE:
        if key in settings:
            yield f"The plan sets {key} to {settings[key]}."
    if not trial.task:
        return
    stated = trial.task.description
    if stated.origin == "landgauge":
        yield "The samples and the split are landgauge's, not the authors'."
    if set(trial.rates) != set(PAPER_RATES):
        rates = ", ".join(f"{rate:g}" if rate else "the recipe's own" for rate in trial.rates)
        yield f"The learning rate is {'chosen from ' * bool(trial.rates[1:])}{rates}, not swept as in appendix G."
    if settings.get("freeze"):
        yield "The encoder is frozen."
    if (backbone := settings.get("backbone", record["backbone"])) not in _BACKBONES + _PUBLISHED:
        yield f"The backbone {backbone} is not one of the paper's at ViT-Base size."
    elif backbone in _PUBLISHED and record["weights"] == "scratch":
        yield f"{backbone} starts without its published weights."
    if "encoder" in settings:
        recipe = "the paper's" if read_series_description(settings["encoder"]).paper else "landgauge's default"
        yield f"The encoder is not the authors': it was pretrained by {recipe} recipe."
    if record["temporal"] not in (None, "max", "attention", "pretrained"):
        yield f"The paper has no temporal module {record['temporal']}."
    if "frames" in settings and settings["frames"] not in _FRAMES[stated.horizon]:
        yield f"The paper has no T={settings['frames']} at a {stated.horizon} horizon."
    if trial.kind == "multilabel":
        yield "mAP is the mean over the classes that vary; the paper does not say which mean it prints."
    yield "Unlike in the authors' code, labels are never rescaled apart from images, and fill and padding are ignored."
