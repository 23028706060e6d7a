import { createHash, timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { type AddressInfo, isIPv4, isIPv6 } from "node:net";
import type { Bus } from "../index.ts";
import { describe, messageOf } from "../support/describe.ts";
import { checkOptions, integerFrom, invalidOption, type Rules, rule, someText } from "../support/options.ts";
import { type Access, createDashboard, DASHBOARD_RULES, type DashboardOptions } from "./handler.ts";
import { toNodeListener } from "./node-listener.ts";
import { turnAway } from "./responses.ts";

const DEFAULT_PORT = 4747;
const MIN_TOKEN_LENGTH = 16;

export interface ServeOptions extends Omit<DashboardOptions, "authorize"> {
  /** The address to listen on. Any but a loopback address needs a `token`. Default "127.0.0.1". */
  host?: string;
  /** 0 picks a free one. Default 4747. */
  port?: number;
  /** 16 characters or more. Browsers ask for it as a password, with any user name. */
  token?: string;
}

export interface DashboardServer {
  readonly url: string;
  /** Ends open pages' requests too. The bus is left running. */
  close(): Promise<void>;
}

const RULES: Rules<ServeOptions> = {
  ...DASHBOARD_RULES,
  host: someText,
  port: integerFrom(0, 65_535),
  // A failed rule would quote the value.
  token: rule("anything", () => true),
};

function isLoopback(host: string): boolean {
  return ["localhost", "::1", "[::1]"].includes(host) || (isIPv4(host) && host.startsWith("127."));
}

/** A site whose name has been pointed at 127.0.0.1 still sends that name. The port may differ, as in an SSH tunnel. */
function loopbackOnly(request: Request): Access {
  return (
    isLoopback(new URL(request.url).hostname) ||
    turnAway(request, 403, "This dashboard answers only as localhost. To reach it by another name, give it a token.")
  );
}

function digestOf(text: string): Buffer {
  return createHash("sha256").update(text).digest();
}

function requireToken(token: string): (request: Request) => Access {
  const expected = digestOf(token);
  return (request) => {
    const [, scheme, value = ""] = /^(\w+) +(.*)$/.exec(request.headers.get("authorization") ?? "") ?? [];
    const isBasic = scheme?.toLowerCase() === "basic";
    const given = isBasic
      ? Buffer.from(value, "base64")
          .toString()
          .replace(/^[^:]*:/, "")
      : value;
    const challenge = { "www-authenticate": `Basic realm="lanebus", charset="UTF-8"` };
    return (
      timingSafeEqual(digestOf(given), expected) ||
      turnAway(
        request,
        401,
        "The token is missing or wrong. Reload, and give it as the password, with any user name.",
        challenge,
      )
    );
  };
}

function checkToken(token: unknown, host: string): void {
  if (token === undefined) {
    if (isLoopback(host)) return;
    throw invalidOption(`${describe(host)} is not a loopback address. Give the dashboard a token, or use 127.0.0.1.`);
  }
  if (typeof token !== "string" || token.length < MIN_TOKEN_LENGTH) {
    throw invalidOption(
      `The dashboard's token must be ${MIN_TOKEN_LENGTH} characters or more. Make one with: openssl rand -hex 16`,
    );
  }
}

/** The dashboard on a server of its own, as `lanebus ui` runs it. */
export async function serveDashboard(bus: Bus, options: ServeOptions = {}): Promise<DashboardServer> {
  checkOptions("serveDashboard()", options, RULES);
  const { host = "127.0.0.1", port = DEFAULT_PORT, token, ...rest } = options;
  checkToken(token, host);
  const dashboard = createDashboard(bus, { ...rest, authorize: token ? requireToken(token) : loopbackOnly });
  const server = createServer(
    toNodeListener(async (request) =>
      new URL(request.url).pathname === "/" ? dashboard(request) : turnAway(request, 404, "The dashboard is at /."),
    ),
  );
  await once(server.listen(port, host), "listening").catch((error: unknown) => {
    throw invalidOption(`The dashboard cannot listen (${messageOf(error)}). Choose another port or host.`);
  });
  return {
    url: `http://${isIPv6(host) ? `[${host}]` : host}:${(server.address() as AddressInfo).port}/`,
    close: () => new Promise((resolve) => server.close(() => resolve()).closeAllConnections()),
  };
}
