#pragma once

/// Fuseline's C++ interface:
///
///     const fuseline::Graph graph = fuseline::load("model.ir");
///     const fuseline::Program program = fuseline::compile(graph, {input});
///     const fuseline::Tensor output = program({input})[0].as<fuseline::Tensor>();
///
/// `docs/cpp.md` lists the names that are public. The others in these headers may change.

#include "fuseline/aot/build.h"
#include "fuseline/executor/program.h"
#include "fuseline/formats/graph_file.h"
#include "fuseline/inspect/dot.h"
#include "fuseline/inspect/file_check.h"
#include "fuseline/inspect/hooks.h"
#include "fuseline/inspect/report.h"
#include "fuseline/interp/interpreter.h"
#include "fuseline/ir/graph.h"
#include "fuseline/ir/parser.h"
#include "fuseline/minify/checks.h"
#include "fuseline/minify/minify.h"
#include "fuseline/passes/complexity.h"
#include "fuseline/passes/pass_manager.h"
#include "fuseline/passes/passes.h"
#include "fuseline/passes/pipeline.h"
#include "fuseline/support/error.h"
#include "fuseline/tensor/tensor.h"
