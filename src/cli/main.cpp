// The pagedkv command. CLI11 is slow to compile, so only this file includes it.
#include <CLI/CLI.hpp>
#include <exception>
#include <functional>
#include <iostream>
#include <string>
#include <utility>

#include "commands.h"
#include "pagedkv/build_info.h"
#include "pagedkv/error.h"

namespace pagedkv::cli {
namespace {

class Command {
 public:
  Command() {
    app_.require_subcommand(0, 1);
    app_.set_version_flag("--version", [] { return "pagedkv " + build_info().version; });
    add_json_flag(app_);
    add("info", "Show the version, the CPU target and the back ends", info);
    add("inspect", "Show what a record holds, from its header", [this] { return inspect(path_); })
        .add_option("FILE", path_, "A saved sequence, or an entry of a store's directory")
        ->required();
    add("verify", "Check every byte against the checksums", [this] { return verify(path_); })
        .add_option("PATH", path_, "A record, or a directory of them")
        ->required();
    add_replay();
    app_.footer(
        "Exit codes: 0 success, 1 a bad record or another failure, 2 a bad argument,\n"
        "3 a file that cannot be read.");
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
      if (!chosen_) {
        std::cerr << app_.help();
        return kUsage;
      }
      const Report report = chosen_();
      (json_ ? print_json : print_text)(report.content, std::cout);
      return std::cout.flush() ? report.exit_code
                               : report_error("cannot write the output", kFailure);
    } catch (const CLI::Success& help_or_version) {
      return app_.exit(help_or_version);
    } catch (const CLI::ParseError& error) {
      return report_error(std::string(error.what()) + "; see pagedkv --help", kUsage);
    } catch (const InvalidArgument& error) {
      return report_error(error.what(), kUsage);
    } catch (const IoError& error) {
      return report_error(error.what(), kUnreadable);
    } catch (const std::exception& error) {
      return report_error(error.what(), kFailure);
    }
  }

 private:
  /// Returns the subcommand, for its options to be added.
  CLI::App& add(const char* name, const char* summary, std::function<Report()> action) {
    CLI::App& subcommand = *app_.add_subcommand(name, summary);
    add_json_flag(subcommand);
    subcommand.callback([this, action = std::move(action)] { chosen_ = action; });
    return subcommand;
  }

  void add_replay() {
    CLI::App& app = add("replay", "Find the hit rate of a request trace at several cache sizes",
                        [this] { return replay(replay_, json_); });
    const auto add_list = [&](const char* name, std::vector<std::string>& list, const char* help) {
      return app.add_option(name, list, help)->delimiter(',')->allow_extra_args(false);
    };
    app.add_option("trace", replay_.trace,
                   "JSON Lines with hash_ids and input_length, or with tokens, of at most 16 MiB\n"
                   "a line; - or nothing for standard input");
    CLI::Option* blocks = add_list("--capacity-blocks", replay_.capacity_blocks,
                                   "Sizes in blocks: 1000,30000,unbounded");
    CLI::Option* memory = add_list("--memory", replay_.memory, "Sizes in bytes: 8GiB,64GiB");
    CLI::Option* model = app.add_option("--model", replay_.model, "A Transformers config.json");
    memory->excludes(blocks);
    model->needs(memory);
    CLI::Option* bytes = app.add_option("--bytes-per-token", replay_.bytes_per_token,
                                        "What a token takes in all layers; it overrides --model");
    bytes->needs(memory);
    app.add_option("--format", replay_.format,
                   "How keys and values are stored; default: the model's dtype")
        ->needs(model)
        ->excludes(bytes);
    app.add_option("--block-size", replay_.block_size,
                   "Tokens in a block, which one of hash_ids stands for; default: 512")
        ->check(CLI::Range(1, 1 << 20));
    app.add_option("--page-size", replay_.page_size, "Tokens in a page; default: a block")
        ->check(CLI::IsMember({16, 32, 64, 128, 256, 512}));
    app.add_option("--plot", replay_.plot, "An SVG file for the hit-rate curve");
  }

  void add_json_flag(CLI::App& app) {
    app.add_flag("--json", json_, "Print JSON")->trigger_on_parse();
  }

  ExitCode report_error(const std::string& message, ExitCode code) const {
    print_text(Fields{{"error", message}}, std::cerr);
    if (json_) print_json(Fields{{"error", message}}, std::cout);
    return code;
  }

  CLI::App app_{"Tools for pagedkv, a paged KV cache.", "pagedkv"};
  bool json_ = false;
  ReplayOptions replay_;
  std::string path_;
  std::function<Report()> chosen_;
};

}  // namespace
}  // namespace pagedkv::cli

int main(int argc, char** argv) { return pagedkv::cli::Command().run(argc, argv); }
