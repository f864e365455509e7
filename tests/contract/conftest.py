import pytest

pytest.register_assert_rewrite("contract.cases")


def pytest_collection_modifyitems(items):
    from contract import shares

    def is_run(item):
        if getattr(item, "cls", None) is None or item.cls.__name__ != "TestInStores":
            return True
        given = item.callspec.params
        return shares.is_run(given["site"], given["variant"], item.originalname, given.get("way"))

    items[:] = filter(is_run, items)
