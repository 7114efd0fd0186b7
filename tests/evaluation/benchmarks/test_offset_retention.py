def test_learned_offset_survives_better_than_gaussian_noise(run_bench, speech_directory, mimi_directory):
    report = run_bench("offsets", "--data", speech_directory, "--clips", 1, "--model", "mimi").report
    ratios = report["projection_ratios"]
    assert ratios["learned"]["value"] > 2 * ratios["Gaussian"]["value"]
