from tests.support.lab import NotebookPage


def run_all(notebook: NotebookPage) -> None:
    """Run every cell, and fail rather than hang if the kernel stops answering."""
    notebook.evaluate(
        "void app.commands.execute('notebook:run-all-cells').then(ok => window.ran = [ok])"
    )
    assert notebook.page.wait_for_function("window.ran").json_value() == [True], "a cell failed"
