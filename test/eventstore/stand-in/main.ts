import { parseArgs } from "node:util";
import { versionOf } from "./later.ts";
import { StandIn } from "./server.ts";

const { values } = parseArgs({
  options: { port: { type: "string" }, anonymous: { type: "boolean" }, version: { type: "string" } },
});
const version = versionOf(values.version);
const standIn = await StandIn.launch({ port: Number(values.port) || undefined, anonymous: values.anonymous, version });

console.log(standIn.url);
console.error(`A stand-in for Event Store ${version}. It keeps everything in memory; Ctrl-C ends it.`);

// The benchmark forks this program, and asks how many requests it has served.
process.on("message", () => process.send?.(standIn.requests));
process.once("disconnect", () => void standIn.stop());
