from hs_assets.pipeline.defaults import config_hash


def test_only_engine_arguments_that_change_the_model_change_the_states(project):
    def identity(**arguments):
        project.recipe(states={"engine_args": arguments})
        pipeline = project.pipeline()
        return pipeline.states.fingerprint, config_hash(pipeline.recipe, "states")

    assert identity(tensor_parallel_size=2) == identity()
    assert not set(identity(quantization="fp8")) & set(identity())


def test_the_default_length_stays_within_the_targets_positions(project):
    project.recipe()
    assert project.pipeline().tokens.max_length == 1024
    project.recipe(tokens={"max_length": 2000})
    assert project.pipeline().tokens.max_length == 2000
