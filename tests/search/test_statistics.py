import pytest
from scipy.special import stdtrit

from autotune.search.study.statistics import t_quantile


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.975, 0.99])
def test_the_t_quantile_equals_scipys(confidence):
    for degrees in range(1, 31):
        assert t_quantile(degrees, confidence) == pytest.approx(stdtrit(degrees, confidence), rel=1e-8)
