def test_every_line_of_slow_txt_names_a_test(pytestconfig):
    assert pytestconfig.stale_slow_patterns == []
