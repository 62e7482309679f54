from tests.support.lab import NotebookPage


def run_all(notebook: NotebookPage) -> None:
    """Run every cell, and fail rather than hang if the kernel stops answering."""
    notebook.evaluate(
        "void app.commands.execute('notebook:run-all-cells').then(ok => window.ran = [ok])"
    )
    if notebook.page.wait_for_function("window.ran").json_value() != [True]:
        outputs = notebook.page.locator(".jp-Cell-outputArea").all_inner_texts()
        raise AssertionError(f"a cell failed: {[text for text in outputs if text][-1:]}")
