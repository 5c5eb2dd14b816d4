import inspect

import pytest

import kinfit
from kinfit.options import OPTIONS
from kinfit.options.keywords import OptionKeywords


def test_option_keywords_list_every_option():
    assert set(OptionKeywords.__annotations__) == set(OPTIONS)


@pytest.mark.parametrize(
    "name", ["fit_study", "find_aif", "compare_aifs", "inspect_study", "run_batch", "make_labels"]
)
def test_help_describes_every_option(name):
    description = inspect.getdoc(getattr(kinfit, name))
    assert [option for option in OPTIONS if f"\n{option} : " not in description] == []
