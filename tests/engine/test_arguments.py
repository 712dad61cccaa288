"""The help that a wrong name gets."""

from tarred_datasets import arguments


def test_a_wrong_name_gets_a_suggestion_or_else_the_choices():
    assert arguments.nearest("txt", ["lang", "text"]) == "Did you mean 'text'?"
    assert arguments.nearest("zzz", []) == "There are none to choose from."
    names = [f"name{number:03}" for number in range(200)]
    assert arguments.nearest("zzz", names[:40][::-1]) == f"The choices are: {', '.join(names[:40])}."
    of_many = arguments.nearest("zzz", [*names, "a_zoo"])
    assert of_many.startswith("The nearest of the 201 choices are: a_zoo, name") and of_many.count(",") == 59
