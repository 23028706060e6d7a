import type { Bus } from "../index.ts";
import type { Awaitable } from "../support/async.ts";
import {
  aBoolean,
  aFunction,
  checkOptions,
  checkValue,
  invalidOption,
  isRecord,
  type Rule,
  type Rules,
  rule,
  someText,
} from "../support/options.ts";
import { endpointsOf } from "./api.ts";
import { pageResponse } from "./document.ts";
import { isForeign } from "./origin.ts";
import { failureResponse, refuse, turnAway } from "./responses.ts";

/** A `Response`, such as a redirect to a login page, is sent as it is. Any other value refuses. */
export type Access = boolean | "read-only" | Response;

export interface DashboardOptions {
  /** Called for every request. The dashboard shows events' data, and can drop dead letters. */
  authorize(request: Request): Awaitable<Access>;
  /** Refuses replay and drop, whatever `authorize` says. Default false. */
  readOnly?: boolean;
  /** Shown in the header, to tell one namespace or environment from another. */
  title?: string;
  /** The page's own origins, such as "http://ops.internal". Needed only on plain HTTP behind a proxy that changes Host. */
  origins?: readonly string[];
}

export type DashboardHandler = (request: Request) => Promise<Response>;

const aBus: Rule = rule("a bus from createBus()", (value) => isRecord(value) && typeof value.stats === "function");

export const DASHBOARD_RULES: Rules<Omit<DashboardOptions, "authorize">> = {
  readOnly: aBoolean,
  title: someText,
  origins: rule(
    `an array of origins with no path, such as ["http://ops.internal"]`,
    (value) => Array.isArray(value) && value.every((each) => URL.canParse(each) && new URL(each).origin === each),
  ),
};

/**
 * The dashboard as a fetch-style handler. It never looks at the path and reads no request body, so one route for GET
 * and POST mounts it anywhere. It uses the broker only while a page is open.
 */
export function createDashboard(bus: Bus, options: DashboardOptions): DashboardHandler {
  checkValue("The first argument of createDashboard()", bus, aBus);
  if (options?.authorize === undefined) {
    throw invalidOption(
      `createDashboard() needs an "authorize" function: the dashboard shows events' data and can drop dead letters. Return true from it for those who may.`,
    );
  }
  checkOptions("createDashboard()", options, { ...DASHBOARD_RULES, authorize: aFunction });
  const { authorize, readOnly: alwaysReadOnly = false, title, origins = [] } = options;
  const endpoints = endpointsOf(bus, title);

  return async (request) => {
    const access = await authorize(request);
    if (isResponse(access)) return access;
    if (access !== true && access !== "read-only")
      return turnAway(request, 403, "You are not allowed to see this dashboard.");
    const readOnly = alwaysReadOnly || access === "read-only";

    const query = new URL(request.url).searchParams;
    const name = query.get("api");
    if (name === null) return ["GET", "HEAD"].includes(request.method) ? pageResponse() : wrongMethod("GET, HEAD");
    const endpoint = Object.hasOwn(endpoints, name) && endpoints[name];
    if (!endpoint) return refuse(404, "The dashboard has no such call. Reload the page.");
    const [method, answer] = endpoint;
    if (request.method !== method) return wrongMethod(method);
    if (isForeign(request, origins)) {
      return refuse(403, `The request is not from the dashboard's own origin. Behind a proxy, set "origins".`);
    }
    if (method === "POST" && readOnly) return refuse(403, "The dashboard is read-only.");
    return answer({ request, query, readOnly }).catch(failureResponse);
  };
}

/** Some servers replace the global class, so `instanceof` would miss a response from `fetch`. */
function isResponse(access: Access): access is Response {
  return isRecord(access) && typeof access.arrayBuffer === "function" && typeof access.status === "number";
}

function wrongMethod(allow: string): Response {
  return refuse(405, `This call takes ${allow}.`, { allow });
}
