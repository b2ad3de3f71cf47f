"""The charts of TensorBoard's Custom Scalars tab, in the order of the questions that they answer."""

from tensorboard.plugins.custom_scalar.layout_pb2 import Category, Chart, Layout, MultilineChartContent

from gradwatch._reporting.curves import ALERTS, SUSPICIONS

_CHARTS = {
    "Are the gradients right?": {
        "Excess: above the threshold of 1 is an alert": ["excess/.*", "threshold"],
        "Alerts at each step": [ALERTS],
        "Coverage: share of gradients compared": ["coverage"],
    },
    "Is anything else suspect?": {
        "Suspicions so far: the Text tab names them": [SUSPICIONS],
        "Gradient norm": ["grad_norm"],
        "Spikes: a point for each, at its norm": ["spike"],
        "Size of the update over that of the weights": ["update_ratio"],
    },
    "How far off is the worst parameter?": {
        "Relative error": ["relative_error/.*"],
        "Cosine: -1 is a flipped sign": ["cosine/.*"],
        "Parameters with a NaN or Inf gradient": ["nonfinite"],
    },
    "What does it cost?": {"Overhead: share of training time": ["overhead"]},
}


def layout() -> bytes:
    categories = [
        Category(title=question, chart=[_chart(*chart) for chart in charts.items()])
        for question, charts in _CHARTS.items()
    ]
    return bytes(Layout(category=categories).SerializeToString())


def _chart(title: str, tags: list[str]) -> Chart:
    return Chart(title=title, multiline=MultilineChartContent(tag=[f"^gradwatch/{tag}$" for tag in tags]))
