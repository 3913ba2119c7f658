// The core of pagedkv.Cache, which pagedkv/_cache.py wraps.
#include "pagedkv/cache.h"

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "batch.h"
#include "bindings.h"
#include "cache_owner.h"
#include "handles.h"
#include "options.h"
#include "stores.h"
#include "torch_threads.h"

namespace pagedkv::python {
namespace {

struct CacheHandle {
  [[nodiscard]] Cache& cache() const { return owner.cache(); }

  /// For a short call, which may have to wait for the thread that writes to the stores.
  template <class Call>
  auto beside_writer(const Call& call) const {  // NOLINT(modernize-use-nodiscard)
    return owner.has_stores() ? without_gil(call) : call();
  }

  CacheOwner owner;
  std::shared_ptr<const Model> model;
};

int traverse_cache(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<CacheHandle>(self)->owner.traverse(visit, arg) : 0;
}

// nanobind's destructor does not call it, so only the garbage collector does.
void finalize_cache(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<CacheHandle>(self)->owner.finalize();
}

void make_cache(CacheHandle* self, nb::handle layers, nb::handle memory, nb::handle states,
                nb::handle page_size, nb::handle rewind, nb::handle device, nb::handle gpu,
                nb::handle threads, nb::handle torch_library, nb::handle spill, nb::handle model_id,
                nb::handle stores) {
  CacheOptions options{.memory = to_int(memory, {"Cache", "memory"}),
                       .page_size = to_int(page_size, {"Cache", "page_size"}),
                       .rewind = to_int(rewind, {"Cache", "rewind"}),
                       .device = to_text(device, {"Cache", "device"})};
  if (!threads.is_none()) {
    options.threads = to_int(threads, {"Cache", "threads"});
    if (options.threads < 1) refuse({"Cache", "threads"}, threads, "at least 1, or None");
  }
  if (!torch_library.is_none()) {
    options.executor = borrow_torch_threads(nb::cast<nb::bytes>(torch_library).c_str());
  }
  if (!spill.is_none()) {
    const auto directory = nb::cast<nb::bytes>(spill[0]);
    options.spill = {std::string(directory.c_str(), directory.size()),
                     to_int(spill[1], {"Spill", "size"})};
  }
  options.model_id = unless_none(to_text, model_id, {"Cache", "model_id"}).value_or("");
  std::vector<std::shared_ptr<PythonStore>> python_stores;
  for (const nb::handle store : stores) {
    auto in_python =
        std::dynamic_pointer_cast<PythonStore>(options.stores.emplace_back(to_store(store)));
    if (in_python != nullptr) python_stores.push_back(std::move(in_python));
  }
  const bool has_stores = !options.stores.empty();
  auto model = std::make_shared<Model>();
  if (!gpu.is_none()) model->device = Device::cuda(nb::cast<int32_t>(gpu));
  for (const nb::handle layer : layers) options.layers.push_back(to_layer(layer));
  model->layers = options.layers;
  for (const nb::handle item : states) {
    const State& state = options.states.emplace_back(to_state(item));
    const Kind kind = nb::cast<bool>(item.attr("_in_torch")) ? Kind::kTorch : Kind::kNumPy;
    model->states.push_back({state.shape, state.dtype, kind});
  }
  new (self)
      CacheHandle{CacheOwner({Cache(std::move(options)), has_stores, std::move(python_stores)}),
                  std::move(model)};
}

std::string to_scope(nb::handle scope, const char* call) {
  return unless_none(to_text, scope, {call, "scope"}).value_or("");
}

SequenceHandle make_sequence(CacheHandle& self, nb::handle tokens, nb::handle scope,
                             nb::handle limit, nb::handle stores) {
  std::vector<Token> prompt;
  if (!tokens.is_none()) prompt = to_ints(tokens, {"sequence", "tokens"});
  const LookupOptions options{.scope = to_scope(scope, "sequence"),
                              .limit = unless_none(to_int, limit, {"sequence", "limit"}),
                              .stores = to_bool(stores, {"sequence", "stores"})};
  return {without_gil([&] { return self.cache().sequence(prompt, options); }), self.model};
}

int64_t match(const CacheHandle& self, nb::handle tokens, nb::handle scope) {
  const std::vector<Token> prompt = to_ints(tokens, {"match", "tokens"});
  return self.cache().match(prompt, {.scope = to_scope(scope, "match")});
}

Prefetch prefetch(CacheHandle& self, nb::handle tokens, nb::handle scope) {
  const std::vector<Token> prompt = to_ints(tokens, {"prefetch", "tokens"});
  return self.cache().prefetch(prompt, {.scope = to_scope(scope, "prefetch")});
}

nb::object last_store_error(const CacheHandle& self) {
  const std::optional<std::string> message = self.cache().last_store_error();
  return message ? to_message(*message) : nb::none();
}

SequenceHandle load(CacheHandle& self, nb::handle path) {
  const std::string name = to_path(path, {"load", "path"});
  return {without_gil([&] { return self.cache().load(name); }), self.model};
}

void flush(CacheHandle& self) {
  without_gil([&] { self.cache().flush(); });
}

StepHandle make_step(CacheHandle& self, nb::handle entries, nb::handle parents,
                     nb::handle bidirectional, nb::handle per_token, nb::handle stream,
                     nb::handle stream_owner) {
  Batch batch(entries, "step", true);
  if (!parents.is_none()) batch.set_parents(parents);
  if (!bidirectional.is_none()) batch.set_bidirectional(bidirectional);
  const StepOptions options{.per_token = to_bool(per_token, {"step", "per_token"}),
                            .stream = to_stream(stream)};
  self.owner.note_step();
  Step step = without_gil([&] { return self.cache().step(batch.appends(), options); });
  return {nb::borrow(stream_owner),    options.stream, std::move(step), self.model,
          std::ssize(batch.appends()), batch.tokens()};
}

bool fits(const CacheHandle& self, nb::handle entries, nb::handle per_token) {
  const Batch batch(entries, "fits", false);
  const StepOptions options{.per_token = to_bool(per_token, {"fits", "per_token"})};
  return self.beside_writer([&] { return self.cache().fits(batch.appends(), options); });
}

nb::dict stats(const CacheHandle& self) {
  const Stats now = self.beside_writer([&] { return self.cache().stats(); });
  nb::dict fields;
  fields["page_size"] = now.page_size;
  fields["used_bytes"] = now.used_bytes;
  fields["cached_bytes"] = now.cached_bytes;
  fields["free_bytes"] = now.free_bytes;
  fields["spilled_bytes"] = now.spilled_bytes;
  fields["lookup_tokens"] = now.lookup_tokens;
  fields["hit_tokens"] = now.hit_tokens;
  fields["evicted_pages"] = now.evicted_pages;
  fields["store_errors"] = now.store_errors;
  return fields;
}

void drop_cached(CacheHandle& self) {
  without_gil([&] { self.cache().drop_cached(); });
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<Prefetch>(module, "Prefetch", nb::is_final(),
                       "A load from the stores that `Cache.prefetch` has started.\n\n"
                       "It holds no page, and dropping it cancels nothing.")
      .def("done", &Prefetch::done, "Returns whether the load has ended, whatever it found.")
      .def(
          "wait", [](const Prefetch& self) { without_gil([&] { self.wait(); }); },
          "Blocks until the load has ended.")
      .attr("__module__") = "pagedkv";
  static const std::array<PyType_Slot, 3> kSlots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse_cache)},
       {Py_tp_finalize, reinterpret_cast<void*>(finalize_cache)},
       {0, nullptr}}};
  nb::class_<CacheHandle>(module, "Cache", nb::type_slots(kSlots.data()))
      .def("__init__", make_cache, any("layers"), any("memory"), any("states"), any("page_size"),
           any("rewind"), any("device"), any("gpu"), any("threads"), any("torch_library"),
           any("spill"), any("model_id"), any("stores"))
      .def("load", load, any("path"))
      .def("flush", flush)
      .def("sequence", make_sequence, any("tokens"), any("scope"), any("limit"), any("stores"))
      .def("match", match, any("tokens"), any("scope"))
      .def("prefetch", prefetch, any("tokens"), any("scope"))
      .def("last_store_error", last_store_error)
      .def("step", make_step, any("batch"), any("parents"), any("bidirectional"), any("per_token"),
           any("stream"), any("stream_owner"))
      .def("fits", fits, any("batch"), any("per_token"))
      .def("stats", stats)
      .def("page_count", [](const CacheHandle& self) { return self.cache().page_count(); })
      .def("drop_cached", drop_cached);
  module.def("finish_writes", finish_writes);
  module.def("note_collection", [](const nb::str& phase, const nb::dict& details) {
    note_collection(std::string_view(phase.c_str()) == "start",
                    nb::cast<int>(details["generation"]));
  });
  module.def("shut_down", shut_down);
  module.def("start_process", [](uint64_t main_thread) {
    reset_threads(main_thread);
    forget_caches();
  });
}

}  // namespace pagedkv::python
