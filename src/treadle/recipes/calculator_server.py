"""The `calculator` task's tool, as an MCP server."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from treadle.recipes import arithmetic


def calculate(expression: str) -> str:
    """Works out a sum."""
    try:
        return arithmetic.calculate(expression)
    except (SyntaxError, ValueError, ArithmeticError) as error:
        raise ToolError(str(error)) from error  # The server hides any other error from the model.


if __name__ == "__main__":
    server = MCPServer("calculator", log_level="ERROR")
    server.tool()(calculate)
    server.run()
