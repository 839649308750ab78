#include "coordinator/text/grammar/reply_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/tokenizer/grammar_codec.h"
#include "coordinator/text/grammar/refusal.h"
#include "coordinator/text/grammar/scalar_grammar.h"
#include "coordinator/text/grammar/schema_algebra.h"
#include "coordinator/text/grammar/schema_grammar.h"

namespace mekong::coordinator::grammar {
namespace {

using ToolChoice = ReplyDemands::ToolChoice;

bool IsStrict(const Json& tool) { return Member(Member(tool, "function"), "strict") == true; }

bool ForcesCall(const ReplyDemands& demands) {
  return demands.tool_choice == ToolChoice::kRequired || demands.tool_choice == ToolChoice::kNamed;
}

// Puts the request's field before what `write` refuses.
std::string ForField(std::string_view field, const auto& write) {
  try {
    return write();
  } catch (const std::invalid_argument& error) {
    Refuse(field, ": ", error.what());
  } catch (const Json::exception& error) {
    Refuse(field, ": the schema is malformed: ", error.what());
  }
}

std::string Ended(const std::string& expression) { return Seq(expression, Literal(checkpoint::kEndByte)); }

struct ContentWriter {
  std::string operator()(std::monostate) const { return Ended(FreeText("", rules)); }

  std::string operator()(const ReplyDemands::JsonObject&) const {
    return Ended(JsonGrammar({{"type", "object"}}, rules));
  }

  std::string operator()(const ReplyDemands::JsonSchema& schema) const {
    return ForField("json_schema", [&] {
      const absl::StatusOr<Json> parsed = ParseJson(schema.text);
      if (!parsed.ok()) Refuse(parsed.status().message());
      return Ended(JsonGrammar(*parsed, rules));
    });
  }

  std::string operator()(const ReplyDemands::Regex& regex) const {
    return ForField("regex", [&] { return RegexGrammar(regex.pattern, rules, checkpoint::kEndByte); });
  }

  std::string operator()(const ReplyDemands::Choice& choice) const {
    if (choice.options.empty()) Refuse("choice: there are no options");
    std::vector<std::string> options;
    for (const std::string& option : choice.options) {
      if (option.find_first_of(checkpoint::kTokenBytes) != option.npos)
        Refuse("choice: an option holds a control character");
      options.push_back(Ended(Literal(option)));
    }
    return rules.AnyOf(options);
  }

  Rules& rules;
};

std::string OneFunction(const std::string& name, const Json& parameters, CallSyntax syntax, Rules& rules) {
  if (syntax == CallSyntax::kXml) {
    return Seq(Literal(absl::StrCat("<function=", name, ">\n")), ParametersGrammar(parameters, rules),
               Literal("</function>"));
  }
  Json object = parameters;
  object["type"] = "object";
  return Seq(Literal(absl::StrCat(R"({"name": ")", name, R"(", "arguments": )")), JsonGrammar(object, rules),
             Literal("}"));
}

// Where the model may choose not to call, only strict tools are held to their schemas.
std::string Calls(const ReplyDemands& demands, const ReplyFormat& format, Rules& rules) {
  std::vector<std::string> functions;
  for (const Json& tool : *format.tools) {
    const std::string name = tool["function"]["name"];
    if (demands.tool_choice == ToolChoice::kNamed && name != demands.tool_name) continue;
    Json parameters =
        ForcesCall(demands) || IsStrict(tool) ? Member(tool["function"], "parameters") : Json::object();
    if (parameters.is_null()) parameters["properties"] = Json::object();
    functions.push_back(
        ForField("tools: " + name, [&] { return OneFunction(name, parameters, format.call_syntax, rules); }));
  }
  const std::string call =
      rules.Add(Seq(Literal(checkpoint::kCallByte), Literal("\n"), rules.AnyOf(functions), Literal("\n"),
                    Literal(checkpoint::kEndCallByte)));
  const bool several = demands.parallel_tool_calls && demands.tool_choice != ToolChoice::kNamed;
  return several ? Seq(call, rules.Add(Seq(Literal("\n"), call)) + "*") : call;
}

}  // namespace

bool NeedsGrammar(const ReplyDemands& demands, const ReplyFormat& format) {
  return demands.content.index() != 0 || ForcesCall(demands) ||
         (format.tools && std::any_of(format.tools->begin(), format.tools->end(), IsStrict));
}

std::string ReplyGrammar(const ReplyDemands& demands, const ReplyFormat& format) {
  Rules rules;
  std::vector<std::string> replies;
  if (!ForcesCall(demands) && demands.content.index() == 0) {
    replies = {
        Ended(Seq(FreeText("", rules), rules.AnyOf({Calls(demands, format, rules), std::string(kEmpty)})))};
  } else {
    if (!ForcesCall(demands)) replies.push_back(std::visit(ContentWriter{rules}, demands.content));
    if (format.tools) replies.push_back(Ended(Calls(demands, format, rules)));
  }
  rules.Define("root", Seq(Literal("\n\n"), rules.AnyOf(replies)));
  return rules.text();
}

}  // namespace mekong::coordinator::grammar
