import pytest


@pytest.mark.slow
@pytest.mark.usefixtures("custom_backend")
def test_registered_backend_is_offered_everywhere():
    from latentmark.app.layout import build_page  # importing Gradio takes seconds

    choice_labels = [
        {value: label for label, value in component.choices}.get("custom")
        for component in build_page().blocks.values()
        if getattr(component, "label", None) in ("backend", "Backend")
    ]
    assert choice_labels == ["custom", "custom: a backend for tests", "custom"]  # the API, step 1 and step 3
