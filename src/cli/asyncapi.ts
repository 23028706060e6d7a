import { existsSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { asyncApi } from "../asyncapi/index.ts";
import { messageOf, printable } from "../support/describe.ts";
import { Failure, printFailure } from "./failure.ts";

async function load(path: string): Promise<object> {
  if (!existsSync(path)) throw new Failure("NOT_FOUND", `There is no file ${path}. Give the path of a module.`);
  try {
    return await import(pathToFileURL(path).href);
  } catch (error) {
    const remedy = /\.[cm]?tsx?$/.test(path) ? ` For TypeScript, compile it, or set NODE_OPTIONS="--import tsx".` : "";
    throw new Failure("FAILED", `${path} could not be loaded: ${messageOf(error)}.${remedy}`);
  }
}

/** It ends the process, since the module may have opened a server or a pool. */
export async function printAsyncApi(
  path: string,
  options: { title?: string; apiVersion: string; json?: boolean },
): Promise<never> {
  const write = process.stdout.write.bind(process.stdout);
  // What the module logs must not end up in the document.
  process.stdout.write = process.stderr.write.bind(process.stderr);
  try {
    const { title, apiVersion: version } = options;
    const document = asyncApi(await load(path), { version, ...(title !== undefined && { title }) });
    const lines = JSON.stringify(document, undefined, 2).split("\n").map(printable);
    await new Promise((written) => write(`${lines.join("\n")}\n`, written));
    process.exit(0);
  } catch (error) {
    process.exit(printFailure(error, options.json === true));
  }
}
