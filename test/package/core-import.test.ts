import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { root } from "../docs/pages.ts";

/** The modules that a process has loaded once it has handled an event. */
async function loadedModules() {
  const script = `
    import { Session } from "node:inspector";
    const { createBus, defineEvent, memory } = await import("lanebus");
    const bus = createBus({ transport: memory() });
    const Ping = defineEvent("ping");
    await new Promise((heard) => {
      bus.group("g").on(Ping, heard);
      bus.start().then(() => bus.publish(Ping, {}));
    });
    await bus.stop();
    const session = new Session();
    session.connect();
    session.on("Debugger.scriptParsed", ({ params }) => console.log(params.url));
    session.post("Debugger.enable");`;
  const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=module", "--eval", script], {
    cwd: root,
  });
  return stdout.split("\n").filter((url) => url.startsWith("file:"));
}

const EXTRAS = /\/node_modules\/|\/dist\/(asyncapi|cli|nestjs|orm|otel|testing|ui|transports\/(?!memory))/;

it("loads no package, tool or broker for a group on memory", async () => {
  const loaded = await loadedModules();
  expect(loaded).toContainEqual(expect.stringMatching(/dist\/consume\/consumer\.js$/));
  expect(loaded.filter((url) => EXTRAS.test(url))).toEqual([]);
});
