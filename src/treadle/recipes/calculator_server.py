"""The `calculator` task's tool, as an MCP server."""

from mcp.server import MCPServer

from treadle.recipes.arithmetic import calculate

if __name__ == "__main__":
    server = MCPServer("calculator", log_level="ERROR")
    server.tool()(calculate)
    server.run()
