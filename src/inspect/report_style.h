#pragma once

#include <string_view>

namespace fuseline::report {

// The graph's edges are drawn for these heights, which the style sheet repeats.
inline constexpr int kRowHeight = 24;
inline constexpr int kGapHeight = 6;

/// The classes `c0`, `c1` and so on.
inline constexpr int kColours = 7;

inline constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --text: #1c2330; --dim: #687183;
  --line: #e1e4ea; --edge: #a9b1c0; --added: #17753a; --removed: #b3261e;
  --mono: ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace }
@media (prefers-color-scheme: dark) { :root { --page: #12151b; --card: #1b2029; --text: #e3e7ee;
  --dim: #929bac; --line: #2c3340; --edge: #566074; --added: #6ccf8b; --removed: #f28b82 } }
.c0 { --c: #3b76d9 } .c1 { --c: #e08a1e } .c2 { --c: #1f9e83 } .c3 { --c: #b556c4 }
.c4 { --c: #d9506a } .c5 { --c: #2ba5c9 } .c6 { --c: #8a9a2b } .foreign { --c: #7d8596 }

* { box-sizing: border-box }
html { scroll-padding-top: 64px }
body { margin: 0; background: var(--page); color: var(--text);
  font: 14px/1.5 Inter, system-ui, sans-serif; font-variant-numeric: tabular-nums }
main { max-width: 1280px; min-width: 760px; margin: auto; padding: 24px 24px 64px }
main > p { margin: 0 0 12px; color: var(--dim) }
h2 { margin: 40px 0 2px; font-size: 19px }
a { color: inherit }
i { color: var(--dim); font-style: normal }
code, pre { font: 12px/1.6 var(--mono) }
nav { position: sticky; top: 0; z-index: 1; display: flex; gap: 24px; align-items: center;
  padding: 12px max(24px, 50% - 616px); background: var(--card); box-shadow: 0 1px var(--line) }
nav h1 { flex: 1; margin: 0; font-size: 16px }
nav a { color: var(--dim); text-decoration: none }
nav a:hover, summary:hover { color: var(--text) }
summary { cursor: pointer }
.more > summary { margin: 8px 0; color: var(--dim) }
.tiles > div, table, .passes { background: var(--card); border-radius: 8px;
  box-shadow: 0 0 0 1px var(--line) }
nav h1, .what, .effect, .graph p span { overflow: hidden; text-overflow: ellipsis;
  white-space: nowrap }

.tiles { display: flex; gap: 12px }
.tiles > div { flex: 1; padding: 12px 16px; color: var(--dim); font-size: 13px }
.tiles b { display: block; color: var(--text); font-size: 22px; white-space: nowrap }

.strip { display: flex; height: 44px; border-radius: 6px; overflow: hidden }
.strip a { background: var(--c); box-shadow: inset -1px 0 #ffffff70 }
.strip a:hover { opacity: .5 }
table { width: 100%; margin-top: 16px; border-collapse: collapse; table-layout: fixed }
th { width: 92px; color: var(--dim); font-size: 12px; font-weight: 500 }
th, td { padding: 5px 12px; text-align: right; white-space: nowrap }
td { border-top: 1px solid var(--line) }
th.number { width: 68px }
.what { width: auto; text-align: left }
td.what:hover { white-space: normal }
td.what::before { content: ""; display: inline-block; width: 9px; height: 9px; margin-right: 8px;
  border-radius: 2px; background: var(--c) }
.what i { margin-left: 6px; font-size: 12px }
th.bar { width: 22% }
.bar b { display: block; min-width: 1px; height: 12px; border-radius: 2px; background: var(--c) }

.graph { display: flex }
.graph > div { flex: 1; min-width: 0 }
.graph svg { flex: none }
.graph path { fill: none; stroke: var(--edge); stroke-width: 1.5 }
.graph circle { fill: var(--c); stroke: var(--c); stroke-width: 1.5 }
.graph .plain { fill: var(--page); stroke: var(--edge) }
.graph hr { height: 6px; margin: 0; border: 0 }
.graph section { overflow: hidden; border-radius: 6px; background: var(--card);
  box-shadow: 0 0 0 1px var(--line) }
.graph section:target { box-shadow: 0 0 0 2px var(--c) }
.graph h3, .graph p { height: 24px; margin: 0; padding: 0 10px; overflow: hidden }
.graph h3 { display: flex; gap: 10px; padding-left: 0; font-size: 12px; font-weight: 600;
  line-height: 24px; background: color-mix(in srgb, var(--c) 14%, var(--card)) }
.graph h3 b { min-width: 36px; padding: 0 6px; background: var(--c); color: #fff;
  text-align: center }
.graph h3 span { margin-left: auto; font-weight: 400 }
.graph p { display: grid; grid-template-columns: 3fr 11fr 4fr 6fr; gap: 14px;
  font: 12px/24px var(--mono) }
.graph p span:last-child, .graph .free { color: var(--dim) }
.graph .free b { font-weight: 400 }
.graph .again { font-style: italic }

.passes > * + * { border-top: 1px solid var(--line) }
.passes summary, .passes > div { display: grid; grid-template-columns: 170px 1fr 100px 80px;
  gap: 12px; padding: 6px 12px }
.passes b::before { content: ""; display: inline-block; width: 16px; color: var(--dim) }
.passes summary b::before { content: "▸" }
.passes [open] summary b::before { content: "▾" }
.passes [open] .effect { white-space: normal }
.passes > div b { color: var(--dim); font-weight: 400 }
.passes .effect ~ span { color: var(--dim); text-align: right }
.effect > * { margin-right: 10px; font: 12px var(--mono); white-space: nowrap }
ins { color: var(--added); text-decoration: none }
del { color: var(--removed); text-decoration: none }
pre { max-height: 70vh; margin: 0; padding: 8px 12px; overflow: auto; background: var(--page) }
pre ins, pre del { display: block }
)";

}  // namespace fuseline::report
