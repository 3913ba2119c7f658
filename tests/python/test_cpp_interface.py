"""Every public name of the C++ headers is pinned in tests/c/cpp_interface_test.cpp.

That file notices a name that changes or goes. This one notices a name that is added.
"""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEADERS = [path for path in (ROOT / "include/pagedkv").glob("*.h") if not path.stem.endswith("_c")]
PINS = (ROOT / "tests/c/cpp_interface_test.cpp").read_text()
# The headers name these templates, and the pins an instance of each.
INSTANCES = {"BasicTensorView": "TensorView", "MlaCache": "MlaCache<TensorView>"}


def declarations(code):
    """Yields the kind, the enclosing scopes and the name of each public declaration."""
    code = re.sub(r"//.*|^#.*|\[\[\w+\]\]|PAGEDKV_API|template <.*?>", "", code, flags=re.MULTILINE)
    while (shorter := re.sub(r"\([^()]*\)", "@", code)) != code:  # @ stands for any parentheses.
        code = shorter
    scopes = []  # None stands for a function's body, an initializer or a private section.
    for text, end in re.findall(r"(.*?)([{};]|\b(?:public|private):)", code, flags=re.DOTALL):
        head = text.partition("=")[0].strip()
        path = "::".join(filter(None, scopes)).split("::")[1:]
        is_public = None not in scopes and "detail" not in path
        opened = re.match(r"(namespace|enum class|class|struct) +([\w:]+)", head)
        if not is_public or not head or re.search(r"\b(operator|override)\b|~", head):
            pass
        elif opened:
            if end == "{" and opened[1] != "namespace":
                yield "type", path, opened[2]
        elif end == "}":
            yield from (("constant", path, name) for name in re.findall(r"\bk[A-Z]\w*", text))
        elif head.startswith("using"):
            if "=" in text:
                yield "type", path, head.split()[1]
        elif function := re.search(r"(\w+)@", head):
            if [function[1]] != path[-1:]:  # The pins call the constructors.
                yield "function", path, function[1]
        elif variable := re.search(r"\b[a-z]\w*$", head):
            yield "constant" if "static " in head else "field", path, variable[0]
        if end == "{":
            scopes.append(opened[2] if opened else None)
        elif end == "}":
            scopes.pop()
        elif end == "private:":
            scopes[-1] = None


def unpinned(code):
    missing, overloads = [], Counter()
    for kind, path, name in declarations(code):
        scope = "::".join(INSTANCES.get(part, part) for part in path)
        full = f"{scope}::{name}".removeprefix("::")
        if kind == "field":
            is_pinned = re.search(rf"STRUCT\({scope},[^;]*FIELD\({name},", PINS)
        elif kind == "function":
            overloads[full] += 1
            is_pinned = PINS.count(f"&{full})") >= overloads[full]
        else:
            is_pinned = re.search(rf"\b{full}\b", PINS)
        if not is_pinned:
            missing.append(full)
    return missing


def test_every_name_is_pinned():
    assert HEADERS
    assert [name for path in HEADERS for name in unpinned(path.read_text())] == []


def test_a_new_name_of_any_kind_is_found():
    code = """
    namespace pagedkv {
    namespace detail { struct Hidden { int64_t x; }; }
    enum class Format : uint8_t { kInt4, kInt2 };
    struct Spill { int64_t size = int64_t{1} << 30; std::string scope{}; };
    class PAGEDKV_API Cache {
     public:
      [[nodiscard]] bool is_open() const { return open_; }
      void flush();
      void flush(const Options& options = {});
     private:
      bool open_;
    };
    struct Novel {};
    using Alias = int64_t;
    PAGEDKV_API void reset();
    }
    """
    expected = "Format::kInt2 Spill::scope Cache::is_open Cache::flush Novel Alias reset"
    assert unpinned(code) == expected.split()
