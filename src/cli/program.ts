/** The commands and their help. Each loads its code only when it runs, which keeps `--help` quick. */
import { createRequire } from "node:module";
import { Command, InvalidArgumentError, Option } from "commander";

const AFTER_HELP = `
Examples:
  export LANEBUS_URL=nats://localhost:4222
  lanebus groups                              which group is behind
  lanebus groups orders                       which key is stuck or parked, and why
  lanebus key t7                              where a key stands in every group
  lanebus dead list orders --error timeout
  lanebus dead replay orders --key t7         free a parked key
  lanebus dead replay orders --all

Exit codes:
  0 done   1 failed or declined   2 bad usage or input   3 not found
  4 broker unreachable or access denied   130 interrupted`;

const PUBLISH_EXAMPLES = `
Without <json>, it reads JSON lines, each the data of one event, from --file or
standard input. All are checked before any is published.

Examples:
  lanebus publish ticket.updated '{"id":"t1","price":10}' --key t1
  lanebus publish ticket.updated --file tickets.jsonl --key-field id`;

function wholeNumberFrom(min: number): (text: string) => number {
  return (text) => {
    if (/^\d{1,15}$/.test(text) && Number(text) >= min) return Number(text);
    throw new InvalidArgumentError(`Give a whole number of ${min} or more.`);
  };
}

/** An action that loads its module, and calls `name` with the command's arguments and then all the options. */
function run<Name extends string>(
  load: () => Promise<Record<NoInfer<Name>, (...args: never[]) => unknown>>,
  name: Name,
): (this: Command) => Promise<void> {
  return async function () {
    await (await load())[name](...([...this.processedArgs, this.optsWithGlobals()] as never[]));
  };
}

function yes(): Option {
  return new Option("-y, --yes", "do not ask first");
}

function store(): Option {
  return new Option("--store <url>", "the PostgreSQL or SQLite database that is the store, if not the broker").env(
    "LANEBUS_STORE_URL",
  );
}

function withPaging(command: Command): Command {
  return command
    .option("--limit <count>", "the most to list", wholeNumberFrom(1), 50)
    .option("--after <id>", "start behind this one")
    .addOption(new Option("--all", "list them all").conflicts("limit"));
}

function withFilters(command: Command): Command {
  return command
    .option("--type <pattern>", "only this type, or a pattern such as 'ticket.*'")
    .option("--key <key>", "only this key")
    .option("--error <text>", "only letters with this in their reason or error")
    .option("--parked", "only letters that have parked their keys");
}

function addDeadCommands(dead: Command): void {
  const load = () => import("./dead.ts");
  const withChoice = (name: string, description: string): Command =>
    withFilters(dead.command(name).description(description))
      .argument("<group>")
      .argument("[ids...]", "the letters' ids, from dead list")
      .option("--all", "every letter that is there now");

  withPaging(withFilters(dead.command("list").description("list a group's dead letters, oldest first")))
    .argument("<group>")
    .action(run(load, "list"));
  dead
    .command("show")
    .description("show one dead letter, with its data and stack")
    .argument("<group>")
    .argument("<id>")
    .action(run(load, "show"));
  withChoice("replay", "send dead letters to their group again, and free their keys").action(run(load, "replay"));
  withChoice("drop", "delete dead letters for good, and free their keys")
    .addOption(store())
    .addOption(yes())
    .action(run(load, "drop"));
}

function addRefusedCommands(refused: Command): void {
  const load = () => import("./refused.ts");
  const subcommand = (name: string, description: string): Command =>
    refused.command(name).description(description).addOption(store());
  const withChoice = (name: string, description: string): Command =>
    subcommand(name, description).argument("[ids...]", "from refused list").option("--all", "every refused event");

  withPaging(subcommand("list", "list the events that the broker would not take, oldest first")).action(
    run(load, "list"),
  );
  withChoice("replay", "have the relay offer refused events to the broker again").action(run(load, "replay"));
  withChoice("drop", "delete refused events for good").addOption(yes()).action(run(load, "drop"));
}

export function createProgram(): Command {
  const { version } = createRequire(import.meta.url)("../../package.json") as { version: string };
  const program = new Command("lanebus")
    .description("Look into a lanebus namespace, and put it right.")
    .version(version)
    .addOption(new Option("-u, --url <url>", "the broker, such as nats://localhost:4222").env("LANEBUS_URL"))
    .addOption(new Option("-n, --namespace <name>", "the namespace").env("LANEBUS_NAMESPACE").default("default"))
    .option("--json", "print JSON, errors included")
    .configureHelp({ showGlobalOptions: true })
    // Commander's messages quote the arguments, so they go out with the other failures, made safe.
    .configureOutput({ outputError() {} })
    .exitOverride()
    .addHelpText("after", AFTER_HELP);

  program
    .command("groups")
    .description("list the groups, or show one with its instances and its stuck and parked keys")
    .argument("[group]")
    .addOption(store())
    .action(run(() => import("./groups.ts"), "groups"));
  program
    .command("key")
    .description("show where a key stands in every group, with its dead letters and saga states")
    .argument("<key>")
    .addOption(store())
    .action(run(() => import("./key.ts"), "key"));
  program
    .command("tail")
    .description("print events as they are published, taking none from any group")
    .argument("[pattern]", "a type, or a pattern such as 'ticket.*'", "*")
    .option("--key <key>", "only this key")
    .option("--limit <count>", "stop after this many", wholeNumberFrom(1))
    .action(run(() => import("./tail.ts"), "tail"));
  program
    .command("publish")
    .description("publish one event, or a file of JSON lines")
    .argument("<type>")
    .argument("[json]", "the event's data")
    .option("-f, --file <path>", "JSON lines; - is standard input")
    .option("--key <key>", "the key of every event")
    .addOption(new Option("--key-field <path>", "take each key from the data, such as id or order.id").conflicts("key"))
    .option("--version-field <path>", "take each version from the data")
    .option("--revision <number>", "the revision of the data's shape (default: 1)", wholeNumberFrom(1))
    .option("--metadata <json>", "a JSON object, for ctx.metadata")
    .option("--id <id>", "the id of a single event")
    .option("--delay <ms>", "make the events due this much later", wholeNumberFrom(0))
    .option("--ttl <ms>", "let them expire after being due this long", wholeNumberFrom(1))
    .option("--to <group>", "send to this group alone")
    .option("--dry-run", "check, and publish nothing")
    .addHelpText("after", PUBLISH_EXAMPLES)
    .action(run(() => import("./publish.ts"), "publish"));
  addDeadCommands(program.command("dead").description("list, show, replay or drop dead letters"));
  addRefusedCommands(program.command("refused").description("list, replay or drop the outbox's refused events"));
  program
    .command("saga")
    .description("show the state and timers of one key of a saga")
    .argument("<saga>")
    .argument("<key>")
    .addOption(store())
    .action(run(() => import("./sagas.ts"), "saga"));
  program
    .command("schedules")
    .description("list the schedules, with each one's last and next tick")
    .addOption(store())
    .action(run(() => import("./sagas.ts"), "schedules"));
  program
    .command("unbind")
    .description("stop a group collecting a type or pattern")
    .argument("<group>")
    .argument("<pattern>", "one of the group's bindings")
    .addOption(yes())
    .action(run(() => import("./remove.ts"), "unbind"));
  program
    .command("reset")
    .description("move a group back to read history again, or past its backlog")
    .argument("<group>")
    .requiredOption("--from <point>", "beginning, now, an age such as 2h, or a time such as 2026-03-01T12:00Z")
    .option("--dry-run", "count what it would repeat and skip, and change nothing")
    .addOption(yes())
    .action(run(() => import("./reset.ts"), "reset"));
  program
    .command("delete-group")
    .description("delete a group, with its backlog and dead letters")
    .argument("<group>")
    .addOption(store())
    .addOption(yes())
    .action(run(() => import("./remove.ts"), "deleteGroup"));
  program
    .command("delete-namespace")
    .description("delete a namespace, with its events, groups, dead letters, outbox and inbox")
    .argument("<namespace>", "never taken from --namespace, so that none is deleted by default")
    .addOption(store())
    .addOption(
      new Option("--store-rows <what>", "what becomes of the outbox and inbox rows").choices(["delete", "keep"]),
    )
    .addOption(yes())
    .action(run(() => import("./remove.ts"), "deleteNamespace"));
  program
    .command("retention")
    .description("show how long settled events are kept, or set it")
    .argument("[age]", "such as 30d, 12h or forever")
    .addOption(yes())
    .action(run(() => import("./retention.ts"), "retention"));
  program
    .command("ui")
    .description("serve the dashboard")
    .option("-p, --port <port>", "0 picks a free one (default: 4747)", wholeNumberFrom(0))
    .option("--host <address>", "any but a loopback address needs a token (default: 127.0.0.1)")
    .addOption(new Option("--token <token>", "the password that browsers must give").env("LANEBUS_UI_TOKEN"))
    .option("--read-only", "refuse replay and drop")
    .option("--title <text>", "shown in the header (default: the namespace)")
    .option("--origin <origins...>", "the page's own origins, on plain HTTP behind a proxy that changes Host")
    .addOption(store())
    .action(run(() => import("./ui.ts"), "ui"));
  program
    .command("asyncapi")
    .description("print an AsyncAPI 3 document for the events, buses and groups that a module exports")
    .argument("<module>", "a JavaScript file, which is run")
    .option("--title <text>", "the document's title (default: the bus's service)")
    .option("--api-version <version>", "the version of your API", "1.0.0")
    .action(run(() => import("./asyncapi.ts"), "printAsyncApi"));
  return program;
}
