#include <gtest/gtest.h>

#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"

namespace fuseline {
namespace {

constexpr std::string_view kEveryForm =
    R"ir(graph(%x.1 : Float(2, *, strides=[3, 1], requires_grad=0, device=cuda:0),
      %untyped,
      %sizes : Half(SS(-2), 2*n + 1, div(n, 2)),
      %ranks : (Tensor(*, *), DoubleTensor(device=cpu), Long(), ComplexFloat(3)),
      %others : Dict(str, Tensor?[])[],
      %self : __torch__.Model):
  %a : int[] = prim::Constant[value=[1, -9223372036854775808]]()
  %b : (float, str, bool) = prim::Constant[value=(-inf, "a\"#\n\001", True)]() # a.py:1:2
  %c : Device = prim::Constant[value="cpu"]()
  %d : NoneType = prim::Constant()
  %e : Float(2, strides=[1]) = prim::Constant[value=0.5 -0. [ CPUFloatType{2} ]]()
  %f : Tensor = prim::Constant[value=<Tensor>]()
  %g : bool = prim::Constant[value=1]()
  %h : int, %i = custom::op[types=[Float(2)], n=size(2*n)](%a, %b), scope: __module.a/b # c.py:3:4
  %j : int = prim::Loop(%h, %g, %h)
    block0(%k : int, %l : int):
       = prim::If(%g)
        block0():
          -> ()
        block1():
          -> ()
      -> (%g, %k)
  return (%j, %untyped)
)ir";

std::string error_of(std::string_view text) {
  try {
    parse(text);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string repeated(std::string_view piece, int count) {
  std::string text;
  for (int index = 0; index < count; ++index) text += piece;
  return text;
}

TEST(Text, PrintsBackAsItWasRead) {
  EXPECT_EQ(parse(kEveryForm).str(), kEveryForm);
  EXPECT_EQ(parse(kEveryForm).clone().str(), kEveryForm);
}

TEST(Text, AnErrorHasLineColumnAndCaret) {
  EXPECT_EQ(error_of("graph(%é):\r\n\t%y = aten::neg(%é %é)\r\n"),
            "line 2, column 20: expected ',' or ')'\n %y = aten::neg(%é %é)\n                   ^");
}

TEST(Text, FaultsAreNamed) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"", "expected 'graph', but the text ends"},
      {"graph(%x, %x): return ()", "%x is defined twice"},
      {"graph(): %y = a::b(%y) return ()", "%y is not defined here"},
      {"graph(%c): = prim::If(%c) block0(): %y = a::b() -> () block1(): -> () return (%y)",
       "%y is not defined here"},
      {"graph(%x : Float(2, strides=[1, 1])): return ()", "2 strides for 1 sizes"},
      {"graph(%x : Float(-2)): return ()", "cannot be negative"},
      {"graph(): %y : int = prim::Constant[value=99999999999999999999]() return ()",
       "out of range"},
      {"graph(): %y : str = prim::Constant[value=\"a]() return ()", "string is not closed"},
      {"graph(): %y : int = prim::Constant[value=1.5]() return ()", "float is declared as int"},
      {"graph(%c : int): = prim::If(%c) block0(): -> () block1(): -> () return ()", "must be bool"},
      {"graph(%c): %y = prim::If(%c) block0(): -> (%c) block1(): -> () return ()",
       "1 branch outputs"},
      {"graph(%n : int): %y : Tensor[] = prim::ListConstruct(%n) return ()", "cannot hold int"},
      {"graph(%x : intTensor(3)): return ()", "sizes follow the name of a dtype"},
      {"graph(): return () more", "expected the end of the text"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_NE(error_of(text).find(message), std::string::npos) << error_of(text);
  }
}

TEST(Text, ANullByteIsRefusedAnywhere) {
  const std::string text = repeated(" ", 100) + "graph(): = a::b[c=" + '\0' + "]() return ()";
  EXPECT_NE(error_of(text).find("not UTF-8 text"), std::string::npos);
}

TEST(Text, TheLowestNumberInASizeIsReadBack) {
  const std::string text =
      parse("graph(): = a::b[c=size((m + n + 1)*(9223372036854775807 + 1))]() return ()").str();
  EXPECT_EQ(parse(text).str(), text);
}

TEST(Text, TheLowestNumberCanBeDivided) {
  const std::string text =
      parse("graph(): = a::b[c=size(div(-9223372036854775808*n, 3*m))]() return ()").str();
  EXPECT_EQ(parse(text).str(), text);
}

TEST(Text, AConstantKeepsItsValuesUnderAnyDeclaredStrides) {
  for (const std::string stride : {"0", "3", "-1", "n", "99999999999"}) {
    const Graph graph = parse("graph(): %c : Float(2, strides=[" + stride +
                              "]) = prim::Constant[value=1 2 [ CPUFloatType{2} ]]() return (%c)");
    EXPECT_NE(graph.str().find("value=1. 2. ["), std::string::npos) << stride;
  }
}

TEST(Text, EveryTruncationIsRefused) {
  for (size_t length = 0; length + 1 < kEveryForm.size(); ++length) {
    EXPECT_THROW(parse(kEveryForm.substr(0, length)), InvalidProgram) << length;
  }
}

TEST(Text, DeepNestingIsRefused) {
  constexpr int kDeep = 100000;
  for (const std::string& text :
       {"graph(%x : " + repeated("(", kDeep), "graph(%x : int" + repeated("[]", kDeep),
        "graph(%x : Float(" + repeated("-(", kDeep), "graph(): = a::b[c=" + repeated("[", kDeep),
        "graph():" + repeated("= a::b() block0():", kDeep)}) {
    EXPECT_NE(error_of(text).find("nested more than 200 deep"), std::string::npos);
  }
}

TEST(Text, NamesAreMadeUnique) {
  Graph graph;
  for (const char* name : {"x", "x", "", "0", "a b"}) graph.add_input({}, name);
  EXPECT_EQ(graph.str(),
            "graph(%x,\n      %x.0,\n      %1,\n      %0,\n      %a_b):\n  return ()\n");
}

}  // namespace
}  // namespace fuseline
