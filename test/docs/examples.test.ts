// Type-checks every `ts` block in README.md and docs/, and everything in examples/, against the built package.
//
// Each block is a module of its own, and must import what it uses. A fragment gets its context in three ways:
// - context.d.ts declares a few names for every page, such as `bus`.
// - A block that opens with ```ts module=@acme/events can be imported under that name, from any page.
// - An HTML comment just above a block is compiled with it: <!-- declare const pool: import("pg").Pool; -->

import { spawnSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it, onTestFinished } from "vitest";
import { blocksOf, pages, root } from "./pages.ts";

const blocks = pages.flatMap((page) => blocksOf(page, "ts", "typescript"));
const wrongBlock = {
  page: "wrong.md",
  line: 1,
  comment: "",
  info: "",
  code: `import { TicketUpdated } from "@acme/events";\nbus.publish(TicketUpdated, { id: "t1", price: "10", version: 1 });`,
};

it("compiles the manual's examples and examples/, and notices a wrong one", () => {
  // Inside the package, so that "lanebus" resolves through its export map.
  mkdirSync(join(root, ".scratch"), { recursive: true });
  const folder = mkdtempSync(join(root, ".scratch", "docs-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));

  const paths: Record<string, string[]> = {};
  for (const { page, line, comment, info, code } of [...blocks, wrongBlock]) {
    const file = `${page.replaceAll("/", "-")}.${line}.ts`;
    // The padding makes an error's line number that of the page.
    writeFileSync(join(folder, file), `${"\n".repeat(line)}${code}\n${comment}\nexport {};\n`);
    const module = /module=(\S+)/.exec(info)?.[1];
    if (module) paths[module] = [`./${file}`];
  }
  const config = {
    extends: join(root, "tsconfig.json"),
    compilerOptions: {
      noEmit: true,
      declaration: false,
      rootDir: root,
      noUnusedLocals: false,
      noUnusedParameters: false,
      // For NestJS.
      experimentalDecorators: true,
      erasableSyntaxOnly: false,
      paths,
    },
    include: ["*.ts", join(root, "test/docs/context.d.ts"), join(root, "examples")],
    // A project of its own, which test/package builds.
    exclude: [join(root, "examples/nestjs")],
  };
  writeFileSync(join(folder, "tsconfig.json"), JSON.stringify(config));

  const tsc = spawnSync(join(root, "node_modules/.bin/tsc"), ["--pretty", "false"], { cwd: folder, encoding: "utf8" });

  expect(blocks.length).toBeGreaterThan(10);
  expect(`${tsc.stdout}${tsc.stderr}`.trim().split("\n")).toEqual([
    expect.stringMatching(/^wrong\.md\.1\.ts\(3,\d+\): error TS2322/),
  ]);
});
