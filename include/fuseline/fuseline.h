#pragma once

/// Fuseline's C++ interface:
///
///     const fuseline::Graph graph = fuseline::load("model.ir");
///     const fuseline::Program program = fuseline::compile(graph, {input});
///     const fuseline::Tensor output = program({input})[0].as<fuseline::Tensor>();
///
/// `docs/cpp.md` lists the names that are public. The others in these headers may change.

#include "aot/build.h"
#include "executor/program.h"
#include "formats/graph_file.h"
#include "inspect/dot.h"
#include "inspect/file_check.h"
#include "inspect/hooks.h"
#include "inspect/report.h"
#include "interp/interpreter.h"
#include "ir/graph.h"
#include "ir/parser.h"
#include "minify/checks.h"
#include "minify/minify.h"
#include "passes/complexity.h"
#include "passes/pass_manager.h"
#include "passes/passes.h"
#include "passes/pipeline.h"
#include "support/error.h"
#include "tensor/tensor.h"
