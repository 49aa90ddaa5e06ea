from hs_assets.defs.instance import local_instance
from hs_assets_tests.tiny import sums


def test_a_trial_takes_a_few_rows_through_and_leaves_the_recipes_own_state_alone(project, cli):
    def state():
        with local_instance() as instance:
            runs = len(instance.get_runs())
        return runs, project.status(), {file: file.stat().st_mtime_ns for file in project.store.rglob("*")}

    project.data(sums(0, 100))
    project.recipe(dataset={"chunk_rows": 64})
    project.run(until="tokens")
    before = state()
    status, output, _ = cli("run", "demo.yaml", "--trial")
    assert status == 0
    assert all(text in output for text in ("48 read", "trials/demo", "predicted:", "The trial passed"))
    assert state() == before
